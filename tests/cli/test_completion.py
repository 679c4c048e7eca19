"""Completion in bash. tests/packages types into each of the three shells."""

import re
import subprocess

import pytest
from command_line import run


def complete(*words):
    """What bash offers for the last word."""
    call = 'COMP_WORDS=(kvloft "$@") COMP_CWORD=$#; _kvloft; echo "${COMPREPLY[@]}"'
    script = run("completion", "bash").stdout + 'compopt() { echo "$2"; }\n' + call
    return subprocess.check_output(["bash", "-c", script, "bash", *words], text=True).split()


def test_every_subcommand_and_flag_of_the_help_is_offered():
    commands = re.findall(r"^  ([a-z]+)  ", run("--help").stdout, re.M)
    assert complete("") == [*commands, "--help", "--version"]
    for command in commands:
        text = run(command, "--help").stdout
        assert complete(command, "--") == re.findall(r"^  (?:-h,)?(--[a-z-]+)", text, re.M)
        assert f"kvloft {command}" in text.split("\nExamples:\n")[1]


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["serve", "--policy", "a"], ["adaptive", "arc"]),
        (["serve", "--policy", "=", "l"], ["lru"]),
        (["serve", "--metrics", "="], ["off"]),
        (["serve", "--memory", ""], []),
        (["serve", "--check", "--pol"], ["--policy"]),
        (["doctor", "--config", ""], ["default"]),
        (["fsck", ""], ["dirnames"]),
        (["completion", ""], ["bash", "zsh", "fish"]),
    ],
)
def test_values_are_offered_by_their_kind(words, offered):
    assert complete(*words) == offered
