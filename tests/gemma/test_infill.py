import re

import pytest

from serve_app.gemma.infill import Gap, MiddleParser

FUNCTION = "def f(x):\n    "


@pytest.mark.parametrize(
    ("prefix", "suffix", "reply", "middle"),
    [
        (FUNCTION, "\n", "return x", "return x"),
        (FUNCTION, "\n", "    return x", "return x"),
        (FUNCTION, "\n", "```py\nreturn x\n```", "return x"),
        (FUNCTION, "\n", "```\r\nreturn x\r\n```\r\nDone.", "return x"),
        (FUNCTION, "\n", "```py\nreturn x", "return x"),
        (FUNCTION, "\n", "```py\n```", ""),
        (FUNCTION + "return ", "", "return x", "x"),
        (FUNCTION + "return ", "\n\nprint(f(1))\n", "def f(x):\n    return x\n\nprint(f(1))\n", "x"),
        ("print(", ")\n", "len(x))", "len(x)"),
        ("print(", ")\n", "len(x)", "len(x)"),
        ("if (a) {\n", "\n}\n", "  if (b) {\n  c();\n  }", "  if (b) {\n  c();\n  }"),
        ("if (a) {\n", "\n}\n", "  c();\n}", "  c();"),
        ("foo(\n  bar(1, ", "\n)\n", "2)", "2)"),
        ("{\n  if (x) {\n    ", "\n}\n", "a();\n  } else {\n    b();\n  }", "a();\n  } else {\n    b();\n  }"),
        ("<div>\n  ", "\n</div>\n", "<div>\n    hi\n  </div>", "<div>\n    hi\n  </div>"),
        ("do\n  ", "\nend\n", "if x\n    y\n  end", "if x\n    y\n  end"),
        (FUNCTION, "\n", "```py\nreturn x```", "return x"),
        (FUNCTION, "\n", "```return x```", "return x"),
        (FUNCTION, "\n", "Here is the code:\n\n```py\nreturn x\n```", "return x"),
        (FUNCTION, "\npass", f"<FILE>\n{FUNCTION}return x\npass</FILE>", "return x"),
        ("x = [1, ", ", 1]", "1", "1"),
        ("a = b", "\n", "b + 1", "b + 1"),
        ("The ", "d\n", "end", "end"),
        ("Use ", " for that.", "`ls`", "`ls`"),
        ("x = ", "\nprint(total)", "1\nprint(total)\nprint(x)\n", "1"),
        ("x = ", "\nprint(x)", "1\nprint(x)\ny = 2", "1\nprint(x)\ny = 2"),
        ("x = [", "\nend\n", "[1,\nend", "[1,"),
        ("total = ab", "\n", "ab + 1", "ab + 1"),
        ("x = ", "\n", "1 + X\n", "1 + X\n"),
        ("", "", "one\n\ntwo\n", "one\n\ntwo\n"),
    ],
)
@pytest.mark.parametrize("replys_end", ["\n", "\r\n"])
@pytest.mark.parametrize("files_end", ["\n", "\r\n"])
def test_a_fence_and_repeats_are_cut_and_nothing_else_whole_or_streamed(
    vocabulary, prefix, suffix, reply, middle, files_end, replys_end
):
    gap = Gap(prefix.replace("\n", files_end), suffix.replace("\n", files_end))
    reply = re.sub(r"\r?\n", replys_end, reply)
    if "\n" in prefix + suffix:
        middle = middle.replace("\n", files_end)
    assert gap.middle(reply, whole=True) == middle
    parser = MiddleParser(vocabulary, gap)
    fragments = [fragment for token in vocabulary.encode([reply]) for fragment in parser.feed(token)]
    assert "".join(each.text for each in (*fragments, *parser.finish(1))) == middle


def test_a_file_with_mixed_line_ends_gets_its_commoner_one():
    assert Gap("a\r\nb\r\n", "\n").middle("c\nd", whole=True) == "c\r\nd"
    assert Gap("a\r\nb\n", "\n").middle("c\r\nd", whole=True) == "c\nd"


@pytest.mark.parametrize("stop_token", [1, None])
def test_a_thought_that_is_never_closed_is_the_middle(vocabulary, stop_token):
    parser = MiddleParser(vocabulary, Gap("x = ", "\n"))
    tokens = vocabulary.encode_raw("<|channel>thought\n1")
    fragments = [fragment for token in tokens for fragment in parser.feed(token)]
    assert [each.text for each in (*fragments, *parser.finish(stop_token))] == ["1"]
