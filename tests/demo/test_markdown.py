"""The route that renders replies for the playground."""

import pytest

from serve_app.api.info.markdown import MAX_CHARACTERS
from serve_app.checkpoints.checkpoint import DEMO_MODEL
from tests.support.serving import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(DEMO_MODEL, None, tmp_path_factory.mktemp("store"), api_keys="key") as server:
        yield server


def render(server, text):
    return server.post("/render_markdown", {"text": text}, headers={"x-api-key": "key"})


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**LLM**s and *GPU*s", "<strong>LLM</strong>s and <em>GPU</em>s"),
        ("**a*b** and 2**3 + 4**2", "<strong>a*b</strong> and 2**3 + 4**2"),
        ("**GPU**s do a**b and c**d", "<strong>GPU</strong>s do a**b and c**d"),
        ("**The *big* GPU**s", "<strong>The <em>big</em> GPU</strong>s"),
        ("**Use 2**3 here**", "<strong>Use 2**3 here</strong>"),
        (r"C:\Users\me\.ssh\_old and \d+\.\d+", r"C:\Users\me\.ssh\_old and \d+\.\d+"),
        ("[![a](https://e.example/p.png)](https://e.example)", '<a href="https://e.example">a</a>'),
        ("这是**重点**内容", "这是<strong>重点</strong>内容"),
        (r"\*a\* and \(b\)", r"*a* and \(b\)"),
        ("<b onclick=a>&lt;", "&lt;b onclick=a&gt;&amp;lt;"),
        ("[a](https://e.example/b_(c))", '<a href="https://e.example/b_(c)">a</a>'),
        ('![<a>"](https://e.example/p.png)', '<a href="https://e.example/p.png">&lt;a&gt;&quot;</a>'),
        ("![](https://e.example/p.png)", '<a href="https://e.example/p.png">https://e.example/p.png</a>'),
        ("<javascript:alert(1)>", "&lt;javascript:alert(1)&gt;"),
    ],
)
def test_a_line_is_rendered(server, text, html):
    assert render(server, text).json() == {"html": f"<p>{html}</p>\n"}


@pytest.mark.parametrize(
    "text",
    [
        "[a](javascript:alert(1))",
        "[a](JaVaScript:alert(1))",
        "![a](data:image/png;base64,AAAA)",
        "[a](//e.example)",
        "[a](/v1/models)",
        "[1]: https://e.example",
    ],
)
def test_all_but_a_link_to_the_web_stays_as_it_was_written(server, text):
    assert render(server, text).json() == {"html": f"<p>{text}</p>\n"}


def test_a_column_is_aligned_without_a_style(server):
    assert '<th class="right">' in render(server, "| a |\n|--:|").json()["html"]


def test_it_needs_a_key(server):
    assert server.post("/render_markdown", {"text": "a"}).status_code == 401


@pytest.mark.parametrize(("length", "status"), [(MAX_CHARACTERS, 200), (MAX_CHARACTERS + 1, 400)])
def test_the_text_has_a_limit(server, length, status):
    assert render(server, "a" * length).status_code == status


def test_a_short_text_cannot_spell_endless_cells(server):
    table = "|a" * 100 + "\n" + "|-" * 100 + "\n" + "a\n" * 100 + "\n"
    assert "too many" in render(server, table * 100).json()["error"]["message"]
