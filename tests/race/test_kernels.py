"""Unit tests of the SIMD kernels against NumPy and SciPy."""

import numba
import numpy as np
import pytest
from scipy import special, stats

from forecomb.race._kernels import dense, normal, orthants, quadrature, simd, sobol
from forecomb.race._kernels.simd import FLOAT32_LANES, FLOAT64_LANES, load, store
from tests.race.oracles import compute_orthant_shares, make_random_corr


@numba.njit
def apply_every_operation(a, b, results):
    x, y = load(a, 0), load(b, 0)
    vectors = (
        *(x + y, x - 2, 3 * y, 1.0 / x, abs(y)),
        simd.multiply_add(x, 2.5, y),
        simd.evaluate_polynomial((2.0, -1.0, 0.5), y),
        simd.select(x > y, x, 0),
        simd.select(x == a[1], 7.0, y),
        simd.broadcast(a[2]) + simd.load_broadcast(b, 3),
    )
    for row, vector in enumerate(vectors):
        store(results, row * len(a), vector)
    return simd.sum_lanes(y), simd.get_last_lane(y), simd.count_true(x > 0), simd.count_true(y > 0)


@pytest.mark.parametrize(("dtype", "lane_count"), [(np.float64, FLOAT64_LANES), (np.float32, FLOAT32_LANES)])
def test_vector_operations_match_numpy(dtype, lane_count):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0.1, 2, lane_count).astype(dtype), rng.normal(size=lane_count).astype(dtype)
    results = np.empty((10, lane_count), dtype)
    reductions = apply_every_operation(x, y, results)
    expected = [x + y, x - 2, 3 * y, 1 / x, abs(y), x * 2.5 + y, np.polyval([2, -1, 0.5], y)]
    expected += [np.where(x > y, x, 0), np.where(x == x[1], 7, y), np.full(lane_count, x[2] + y[3])]
    np.testing.assert_allclose(results, expected, atol=50 * np.finfo(dtype).eps)
    assert reductions == (pytest.approx(y.sum(), abs=1e-5), y[-1], lane_count, (y > 0).sum())


def test_packed_blocks_preserve_rows_and_are_cache_aligned():
    rows = np.arange(3.0 * 2 * FLOAT32_LANES).reshape(3, -1)
    blocks = simd.pack_blocks(rows, rows.shape)
    assert (np.hstack(list(blocks)) == rows).all()
    assert blocks.ctypes.data % 64 == 0


def test_float64_normal_functions_match_scipy_in_the_tails():
    @numba.njit
    def evaluate_float64(z, densities, cdfs):
        for offset in range(0, len(z), FLOAT64_LANES):
            density, cdf = normal.compute_density_and_cdf(load(z, offset))
            store(densities, offset, density)
            store(cdfs, offset, cdf)

    z = np.linspace(-normal.MAX_Z, normal.MAX_Z, 1024)
    densities, cdfs = np.empty((2, len(z)))
    evaluate_float64(z, densities, cdfs)
    np.testing.assert_allclose(densities, stats.norm.pdf(z), rtol=1e-11)
    np.testing.assert_allclose(cdfs, special.ndtr(z), rtol=1e-10)


def test_float32_normal_functions_match_scipy():
    @numba.njit
    def evaluate_float32(z, p, cdfs, quantiles):
        for offset in range(0, len(z), FLOAT32_LANES):
            store(cdfs, offset, normal.compute_float32_cdf(load(z, offset)))
            store(quantiles, offset, normal.compute_float32_quantile(load(p, offset)))

    z, p = np.linspace(-8, 8, 1024, dtype=np.float32), np.linspace(1e-4, 1 - 1e-4, 1024, dtype=np.float32)
    cdfs, quantiles = np.empty((2, len(z)), np.float32)
    evaluate_float32(z, p, cdfs, quantiles)
    np.testing.assert_allclose(cdfs, special.ndtr(z), atol=2e-5)
    np.testing.assert_allclose(special.ndtr(quantiles), p, atol=3e-5)


@pytest.mark.parametrize(("dimensions", "bit_count"), [(4001, 13), (4, 24)])
def test_direction_numbers_match_scipy_sobol_points(dimensions, bit_count):
    sequence = stats.qmc.Sobol(dimensions, scramble=False)
    sequence.random(1)
    for bit in range(bit_count):
        point = sequence.fast_forward(2**bit - 1).random(1)[0]
        assert (sobol.load_direction_numbers()[bit, :dimensions] == point * 2 ** (bit + 1)).all()


def test_scrambled_points_fill_every_stratum():
    first, second = sobol.generate_uniforms(0, 1024), sobol.generate_uniforms(1, 1024)
    assert sorted((first * 32).astype(int) * 32 + (second * 32).astype(int)) == list(range(1024))


def test_factorize_matches_cholesky_of_differences_from_first_contributor():
    corr, upper = (
        make_random_corr(np.random.default_rng(1), 40, 80),
        np.zeros((40, 40 + dense.COLUMN_PADDING)),
    )
    assert dense.factorize(corr, np.arange(40), 40, upper)
    lower, differences = upper[:39, 1:40].T, np.c_[-np.ones(39), np.eye(39)]
    np.testing.assert_allclose(lower, np.linalg.cholesky(differences @ corr @ differences.T), atol=1e-6)


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6, 13, 33])
def test_win_counts_match_numpy(size):
    rng = np.random.default_rng(size)
    corr, abilities = make_random_corr(rng, size, 2 * size), rng.normal(size=size) / 3
    normals = rng.normal(size=(size - 1, 2048))
    shares, statuses = np.empty((1, size)), np.empty(1, np.int64)
    draw_table = dense.DrawTable(simd.pack_blocks(normals, normals.shape), np.full(size + 1, 4096))
    dense.race_rows(abilities[None], corr[None], 1.0, draw_table, False, shares, statuses)
    differences = np.c_[-np.ones(size - 1), np.eye(size - 1)]
    noise = np.pad(np.linalg.cholesky(differences @ corr @ differences.T) @ normals, ((1, 0), (0, 0)))
    winners = (np.c_[noise, -noise].T + abilities).argmax(axis=1)
    np.testing.assert_allclose(shares[0] * 4096, np.bincount(winners, minlength=size), atol=1)


def test_quadrature_and_its_inverse_match_orthant_probabilities():
    abilities = np.array([[0.7, -0.2, 0.1, -0.6]])
    shares, calibrated = np.empty((2, 1, 4))
    quadrature.race_rows(abilities, 1.0, shares)
    quadrature.calibrate_rows(shares, 1e-9, calibrated)
    np.testing.assert_allclose(shares[0], compute_orthant_shares(abilities[0], np.eye(4)), atol=2e-5)
    np.testing.assert_allclose(calibrated, abilities, atol=1e-8)


def test_sequential_conditioning_matches_orthant_probabilities():
    rng = np.random.default_rng(2)
    corr, abilities, wins = make_random_corr(rng, 4), rng.normal(size=4) / 3, np.zeros(4)
    differences = np.c_[-np.ones(3), np.eye(3)]
    loadings = np.pad(np.linalg.cholesky(differences @ corr @ differences.T), ((1, 0), (0, 0)))
    points = simd.pack_blocks((sobol.generate_uniforms(dimension, 4096) for dimension in range(4)), (4, 4096))
    orthants.integrate_orthants(abilities, 1.0, loadings, points, wins, 0, 4)
    np.testing.assert_allclose(wins, compute_orthant_shares(abilities, corr), atol=2e-4)
