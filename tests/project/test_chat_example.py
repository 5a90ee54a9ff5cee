"""examples/chat.py, on a tiny bundle."""

import sys
from pathlib import Path

from support.bundles import create_engine, litert_lm, write_bundle
from support.commands import run_command

CHAT_SCRIPT = Path(__file__).parents[2] / "examples" / "chat.py"
QUESTIONS = ("Hello", "And then")


def test_chat_answers_as_a_stock_conversation_does_and_prints_no_notices(tmp_path, monkeypatch):
    bundle = write_bundle(tmp_path / "tiny.litertlm")
    with create_engine(bundle, cache_dir=":nocache") as engine:
        conversation = engine.create_conversation(sampler_config=litert_lm.SamplerConfig(top_k=1), max_output_tokens=9)
        expected_answers = [str(conversation.send_message(question)) for question in QUESTIONS]
        conversation.close()
    monkeypatch.setenv("NEONLITE_CACHE_DIR", str(tmp_path / "cache"))
    arguments = [bundle, "--most-tokens=9", "--temperature=0"]
    result = run_command(sys.executable, CHAT_SCRIPT, *arguments, input="\n\n".join(QUESTIONS))
    assert (result.returncode, result.stderr) == (0, "Ask something, or end with Ctrl-D.\n")
    assert result.stdout.splitlines() == expected_answers and all(expected_answers)
    assert any((tmp_path / "cache").rglob("*program*"))
