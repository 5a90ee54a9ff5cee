"""`neonlite.attach_litert_lm`, on the installed release of LiteRT-LM. CI runs these for each tested release."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import neonlite
import pytest
from neonlite.delegate import callbacks
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.host import litert_lm_slot
from neonlite.delegate.litert_lm import releases
from support.bundles import (
    PROMPT,
    RESIZABLE_LENGTH,
    compute_score,
    create_engine,
    create_greedy_session,
    generate_text,
    litert_lm,
    write_bundle,
)
from support.subprocesses import run_in_subprocess

SCORE_TOLERANCE = 1e-3
"""The score is a float32 sum of 11 log probabilities, of about -50 in all."""


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "tiny.litertlm")


@pytest.fixture
def attachment():
    with neonlite.attach_litert_lm() as attachment:
        yield attachment


@pytest.fixture
def untested_release(monkeypatch):
    monkeypatch.setattr(litert_lm_slot, "TESTED_RELEASES", ())
    releases.describe_unsupported_release.cache_clear()
    yield
    releases.describe_unsupported_release.cache_clear()


def compute_stock_results(path, **settings):
    with create_engine(path, cache_dir=":nocache", **settings) as engine:
        return generate_text(engine), pytest.approx(compute_score(engine), abs=SCORE_TOLERANCE)


def assert_fully_delegated(attachment):
    report = attachment.report()
    assert report.program_count >= 2
    assert [node for node in report.nodes if not node.delegated or node.fallbacks] == []


def test_version_is_that_of_the_distribution():
    assert releases._get_version() == metadata.version("litert-lm-api")


@pytest.mark.parametrize("feature", ["has_embedder", "has_external_weights"])
def test_engine_gives_stock_text_and_scores(tmp_path, feature):
    path = write_bundle(tmp_path / "tiny.litertlm", **{feature: True})
    expected_text, expected_score = compute_stock_results(path)
    assert len(set(expected_text)) > 3
    with neonlite.attach_litert_lm() as attachment, create_engine(path) as engine:
        assert (generate_text(engine), compute_score(engine)) == (expected_text, expected_score)
    assert_fully_delegated(attachment)
    operators = [node.op for node in attachment.report().nodes]
    assert "STABLEHLO_COMPOSITE" in operators and "GATHER" in operators


@pytest.mark.parametrize(("options", "expected_count"), [({}, 3), ({"number-of-threads": 2}, 2)])
def test_engine_thread_count_applies_unless_the_options_have_one(bundle, options, expected_count):
    other_partitions = get_live_partitions()
    with neonlite.attach_litert_lm(options), create_engine(bundle, thread_count=3):
        partitions = [partition for partition in get_live_partitions() if partition not in other_partitions]
        assert {partition.options.threads for partition in partitions} == {expected_count}


def test_invalid_option_is_rejected_before_any_engine():
    with pytest.raises(ValueError, match="did you mean 'number-of-threads'"):
        neonlite.attach_litert_lm(number_of_thread=2)


def test_detached_engine_is_stock_and_attached_ones_keep_running(bundle):
    expected_text, _ = compute_stock_results(bundle)
    with neonlite.attach_litert_lm():
        attached_engine = create_engine(bundle)
    partitions = get_live_partitions()
    with attached_engine, create_engine(bundle, cache_dir=":nocache") as stock_engine:
        assert get_live_partitions() == partitions != []
        assert generate_text(attached_engine) == generate_text(stock_engine) == expected_text


def test_engines_of_two_bundles_run_at_once_and_reopen(tmp_path):
    paths = [write_bundle(tmp_path / f"{seed}.litertlm", seed=seed) for seed in (0, 2)]
    expected_texts = [compute_stock_results(path)[0] for path in paths]
    assert expected_texts[0] != expected_texts[1]

    def load_and_generate(path):
        with create_engine(path, thread_count=2) as engine:
            return generate_text(engine)

    other_partitions = get_live_partitions()
    with neonlite.attach_litert_lm() as attachment, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(load_and_generate, paths * 3)) == expected_texts * 3
    assert_fully_delegated(attachment)
    assert set(get_live_partitions()) <= set(other_partitions)


def test_cache_lengths_that_the_engine_writes_into_one_file_get_their_own_programs(tmp_path):
    path = write_bundle(tmp_path / "resizable.litertlm", cache_length=RESIZABLE_LENGTH)
    expected_results = compute_stock_results(path, max_num_tokens=256)
    time.sleep(0.05)  # A file that has just been written is identified by its contents.
    file_keys = []
    for length in (256, 512, 256):
        other_partitions = get_live_partitions()
        with neonlite.attach_litert_lm() as attachment, create_engine(path, max_num_tokens=length) as engine:
            assert (generate_text(engine), compute_score(engine)) == expected_results
            partitions = [partition for partition in get_live_partitions() if partition not in other_partitions]
            file_keys.append({partition.subgraph.file_key for partition in partitions if not partition.subgraph.index})
        assert_fully_delegated(attachment)
    if file_keys[0] == {""}:
        pytest.skip("the file system's timestamps cannot identify a file")
    assert file_keys[0] == file_keys[2] != file_keys[1]


def test_rewritten_bundle_is_compiled_again(tmp_path):
    path = tmp_path / "tiny.litertlm"
    for seed in (0, 2):
        expected_text, _ = compute_stock_results(write_bundle(path, seed=seed))
        time.sleep(0.05)
        with neonlite.attach_litert_lm(), create_engine(str(path)) as engine:
            assert generate_text(engine) == expected_text


def test_later_tokens_do_not_enter_python(bundle, attachment, monkeypatch):
    requests = []
    dispatch_request = callbacks._dispatch_request
    monkeypatch.setattr(callbacks, "_dispatch_request", lambda *call: requests.append(call) or dispatch_request(*call))
    with create_engine(bundle) as engine:
        generate_text(engine)
        assert requests
        requests.clear()
        generate_text(engine)
    assert requests == []


def test_engine_writes_no_xnnpack_weight_cache(bundle, tmp_path, attachment):
    with create_engine(bundle) as engine:
        generate_text(engine)
    assert os.listdir(tmp_path) == ["tiny.litertlm"]


def test_stream_matches_and_engine_survives_a_cancellation(bundle):
    expected_text, _ = compute_stock_results(bundle)
    with neonlite.attach_litert_lm() as attachment, create_engine(bundle, thread_count=2) as engine:
        with create_greedy_session(engine, max_output_tokens=500) as session:
            session.run_prefill([PROMPT])
            for _ in get_stream(session):
                session.cancel_process()
        with create_greedy_session(engine) as session:
            session.run_prefill([PROMPT])
            assert "".join(response.texts[0] for response in get_stream(session)) == expected_text
    assert_fully_delegated(attachment)


def get_stream(session):
    """Return the decoded chunks, by the method of either tested release."""
    return session.run_decode_stream() if hasattr(session, "run_decode_stream") else session.run_decode_async()


def test_benchmark_runs_on_neonlite(bundle, attachment):
    benchmark = litert_lm.Benchmark(bundle, litert_lm.Backend.CPU(thread_count=1), prefill_tokens=16, decode_tokens=4)
    assert benchmark.run().last_decode_token_count == 4
    assert_fully_delegated(attachment)


@pytest.mark.parametrize("parameter", ["backend", "vision_backend"])
def test_gpu_engine_is_left_alone(tmp_path, attachment, caplog, parameter):
    with pytest.raises(RuntimeError):  # The file is missing, so that no GPU is needed.
        litert_lm.Engine(str(tmp_path / "missing.litertlm"), **{parameter: litert_lm.Backend.GPU()})
    assert "left missing.litertlm alone, since the program asks for a GPU or an NPU" in caplog.text


def test_failed_load_restores_the_slot(tmp_path, attachment):
    expected_address = litert_lm_slot.find_slot().value
    with pytest.raises(RuntimeError):
        create_engine(str(tmp_path / "missing.litertlm"))
    assert litert_lm_slot.find_slot().value == expected_address


def test_untested_release_attaches_after_its_self_check(bundle, untested_release, tmp_path, monkeypatch):
    for _ in range(2):
        with neonlite.attach_litert_lm(cache_dir=tmp_path / "cache") as attachment, create_engine(bundle):
            assert_fully_delegated(attachment)
        releases.describe_unsupported_release.cache_clear()
        monkeypatch.setattr(releases, "_run_self_check", None)  # The second load finds the stored success.


def test_release_that_fails_the_self_check_is_left_alone(bundle, tmp_path):
    """The copy of the package has another version, and a library without either accelerator slot."""
    package = shutil.copytree(litert_lm.__path__[0], tmp_path / "site" / "litert_lm")
    (tmp_path / "site" / "litert_lm_api-9.9.9.dist-info").mkdir()
    library = package / "liblitert-lm.so"
    contents = library.read_bytes().replace(b"YNNPackAccelerator", b"ZNNPackAccelerator")
    library.write_bytes(contents.replace(b"LinkedAcceleratorGpuDef", b"LinkedAcceleratorGpuDeg"))
    source = f"""
        import logging
        from support.bundles import create_engine, generate_text

        logging.basicConfig(stream=sys.stdout)
        attachment = neonlite.attach_litert_lm()
        print(generate_text(create_engine({bundle!r}, cache_dir=":nocache")), len(attachment.report().nodes))
    """
    output = " ".join(run_in_subprocess(source, PYTHONPATH=str(tmp_path / "site")))
    assert "left tiny.litertlm alone, since litert-lm-api 9.9.9 has failed NeonLite's self-check" in output
    assert "0 pointers to YNNPACK's definition" in output
    assert output.endswith(" ".join([*compute_stock_results(bundle)[0].split(), "0"]))


def test_interrupted_load_leaves_a_usable_process_that_exits_with_an_open_engine(bundle, tmp_path):
    source = f"""
        import signal
        from neonlite.delegate.partitioning import partition_cache
        from support.bundles import create_engine, generate_text

        def interrupt_once(*arguments):
            partition_cache._run_partitioner = run_partitioner
            os.kill(os.getpid(), signal.SIGINT)
            return run_partitioner(*arguments)

        run_partitioner, partition_cache._run_partitioner = partition_cache._run_partitioner, interrupt_once
        attachment = neonlite.attach_litert_lm(cache_dir="")
        try:
            create_engine({bundle!r})
        except KeyboardInterrupt:
            print("interrupted")
        engine = create_engine({bundle!r}, thread_count=2)
        print(generate_text(engine), all(node.delegated for node in attachment.report().nodes))
    """
    assert run_in_subprocess(source) == ["interrupted", *compute_stock_results(bundle)[0].split(), "True"]
