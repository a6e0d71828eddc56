"""Workers that each used every core for NumPy would spend their time waiting for one another."""

from threadpoolctl import ThreadpoolController

from fedbeat.federation.transport.devices import _blas_libraries, torch_threads


def test_numpy_keeps_to_a_workers_threads_and_to_a_lower_limit():
    _blas_libraries.cache_clear()
    blas = ThreadpoolController().select(user_api="blas")
    for before, asked in [(2, 1), (1, 2)]:
        with blas.limit(limits=before):
            with torch_threads(asked):
                assert all(library["num_threads"] == 1 for library in blas.info())
            assert all(library["num_threads"] == before for library in blas.info())
