import gc
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, is_hypothesis_test, settings

import glassfold as gf
from glassfold.cli.cache import use_cache

SHARED = Path(__file__).resolve().parents[1] / "shared"

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Most tests run small programs once, so compiling is nearly all of their time. `make test` spares
# them the compiler's optimisations, but never the laws, which must see what users see. The workers,
# and the processes that they start, also share each program through the commands' own cache.
os.environ["GLASSFOLD_CACHE"] = "off"
if IS_UNOPTIMISED := "GLASSFOLD_UNOPTIMISED" in os.environ:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    os.environ["GLASSFOLD_CACHE"] = str(Path(__file__).with_name(".test_cache"))
    use_cache()

import jax  # noqa: E402  # it reads those variables

os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # so that a test can give a command another cache
if IS_UNOPTIMISED and jax.__version_info__ < (
    0,
    11,
):  # there, the older generator takes half as long
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(50_000)  # as the commands do, since tracing makes so many objects

settings.register_profile(
    "laws",
    derandomize="GLASSFOLD_UNSEEDED" not in os.environ,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("GLASSFOLD_EXAMPLES", "10")),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("laws")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_hypothesis_test(getattr(item, "obj", None)):
            item.add_marker(pytest.mark.law)


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    if terms := sum(dict(report.user_properties).get("terms", 0) for report in passed):
        terminalreporter.write_line(f"No run left its bounds, on {terms:,} random terms.")
    if tried := sum(dict(report.user_properties).get("mutations", 0) for report in passed):
        terminalreporter.write_line(f"No false certificate was accepted, in {tried:,} mutations.")
    verdicts = Counter(v for r in passed for v in dict(r.user_properties).get("verdicts", ()))
    if verdicts:
        terminalreporter.write_line(f"`predict` contradicted no verdict of {dict(verdicts)}.")


@pytest.fixture(autouse=True)
def _for_docstrings(request):
    """An example has `gf` and `np`, and an empty folder to write in."""
    if isinstance(request.node, pytest.DoctestItem):
        request.node.dtest.globs.update(gf=gf, np=np)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the data sets in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def onnxruntime():
    return pytest.importorskip("onnxruntime")


@pytest.fixture(scope="session")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def peer_of_an_example(request):
    if request.node.name == "glassfold.formats.pytorch.from_torch":
        pytest.importorskip("torch")


def pytest_sessionfinish(session):
    """In CI nothing may be skipped: a test that never runs protects nothing."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("GLASSFOLD_NO_SKIPS") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("Tests were skipped, and GLASSFOLD_NO_SKIPS forbids that.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True, scope="module")
def few_programs():
    """Each compiled program maps memory, and past Linux's limit on mappings XLA crashes."""
    yield
    jax.clear_caches()
