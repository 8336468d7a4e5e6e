"""Fixtures for all tests."""

import logging

import pytest


@pytest.fixture(autouse=True)
def restore_logger():
    """Undo the logging configuration of a command that a test ran in this process."""
    logger = logging.getLogger("forecomb")
    level, handlers, propagate = logger.level, logger.handlers[:], logger.propagate
    yield
    logger.setLevel(level)
    logger.handlers, logger.propagate = handlers, propagate
