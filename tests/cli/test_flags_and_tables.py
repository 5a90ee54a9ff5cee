"""Tests the flags of boolean options, and tables with long tensor names."""

import fnmatch
import re

import pytest
from click.testing import CliRunner
from neonlite.cli.command import create_command
from neonlite.delegate.abbreviations import MAX_PATTERN_LENGTH, build_name_patterns
from neonlite.delegate.options import OPTIONS, parse_flag, parse_options
from support.commands import run_json_command, run_neonlite
from support.net import Net

BOOLEAN_OPTIONS = [name for name, option in OPTIONS.items() if option.parse is parse_flag]
MAX_LINE_LENGTH = 200


def build_long_name(layer_index, projection):
    scope = f"transformers.models.Model/Decoder_{layer_index}/Attention_self_attn/Linear_{projection}_proj"
    return ";".join([f"{scope}/torch.nn.modules.linear.Linear/aten.matmul.default"] * 10)


@pytest.mark.parametrize(
    "names",
    [
        [build_long_name(index, projection) for index in range(30) for projection in "qkv"],
        ["x" * 500 + middle + "x" * 500 for middle in ("a", "b", "ab", "a,b", "[a]")],
        ["short", "a,b", "list[0]", " padded ", "line\nbreak", "key=value"],
    ],
)
def test_each_pattern_selects_only_its_own_name(names):
    for name, pattern in build_name_patterns(names).items():
        [(parsed_pattern, _)] = parse_options({"schedule": f"{pattern}=direct"}).settings.overrides
        assert len(pattern) <= MAX_PATTERN_LENGTH and pattern.isprintable()
        assert fnmatch.filter(names, parsed_pattern) == [name]


def test_names_without_a_unique_pattern_get_distinct_abbreviations():
    names = ["ab" * count for count in (100, 101, 102)]
    patterns = build_name_patterns(names)
    assert len(set(patterns.values())) == 3 and all(fnmatch.fnmatchcase(name, patterns[name]) for name in names)


def test_tables_have_short_lines_and_a_listed_layer_can_be_scheduled(save_model):
    net = Net()
    x = net.add_random_input(1, 16, 16, 32)
    outputs = [net.add_conv(x, 32, 32, size=3) for _ in range(2)]
    net.add_outputs(*outputs, net.add_op("NEG", [net.add_random_input(2, dtype="uint16")]))
    for index, tensor in enumerate(net.subgraph.tensors):
        tensor.name = build_long_name(index, "q")
    table = run_neonlite("check", "--methods", "--nodes", save_model(net)).stdout
    assert "uint16" in table and max(map(len, table.splitlines())) <= MAX_LINE_LENGTH

    net.subgraph.operators.pop()
    net.subgraph.outputs.pop()
    pattern = re.findall(r"^(\S+) +float32\[", table, re.MULTILINE)[1]
    schedule_flag = f"--schedule=*=direct,{pattern}=winograd"
    choices = run_json_command("check", "--methods", schedule_flag, save_model(net))["methods"]
    methods = [(choice["layer"], choice["method"].split()[0]) for choice in choices]
    assert methods == [(build_long_name(outputs[0], "q"), "direct"), (build_long_name(outputs[1], "q"), "winograd")]

    net.subgraph.inputs.pop()
    table = run_neonlite("verify", "--trials=1", save_model(net)).stdout
    assert table.count("right") == 2 and max(map(len, table.splitlines())) <= MAX_LINE_LENGTH


def test_help_lists_both_flags_of_each_boolean_option():
    text = run_neonlite("exec", "--help").stdout
    assert "wait-for-compile" in BOOLEAN_OPTIONS
    for name in BOOLEAN_OPTIONS:
        assert f"--{name} / --no-{name}" in text


@pytest.mark.parametrize(("prefix", "expected"), [("--", True), ("--no-", False)])
def test_each_boolean_flag_reaches_the_command(prefix, expected):
    received = []

    @create_command("example", is_quiet=False)
    def record_options(options, as_json):
        received.append(options)
        return 0

    for arguments in ([prefix + name for name in BOOLEAN_OPTIONS], []):
        assert CliRunner().invoke(record_options, arguments).exit_code == 0
    assert received == [dict.fromkeys(BOOLEAN_OPTIONS, expected), {}]
