import pytest

from forecomb.errors import InputError


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    def raise_download_error(path, *_):
        raise InputError(f"Cannot download {path.name}.")

    monkeypatch.setattr("forecomb.tables.m4._download", raise_download_error)


@pytest.fixture
def stub_figures(monkeypatch):
    """Replace plotting and rendering, which take most of the time of a small run."""
    monkeypatch.setattr("forecomb.report.details.plot_evaluation", lambda *_: [("weights", None)])
    monkeypatch.setattr("forecomb.report.page.plot_ranking", lambda *_: None)
    monkeypatch.setattr("forecomb.report.page.render_figure", lambda *_: b"a figure")
