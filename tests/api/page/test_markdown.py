import re
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simonlm.api.page.markdown import ALLOWED_TAGS, to_html

HOSTILE = '<img src=x onerror="document.title=1"> ![a](http://127.0.0.1:9/a.png) [b](javascript:1)'


def shown(text):
    return unescape(re.sub(r"<[^>]*>", "", to_html(text))).strip()


def tags(html):
    return set(re.findall(r"<(\w+)", html))


def test_markdown_runs_nothing_and_loads_nothing():
    html = to_html(f"{HOSTILE}\n\n<script>1</script>\n\n```html\n<b>\n```\n\n**x**")
    assert tags(html) == {"p", "a", "pre", "code", "span", "strong"}
    assert re.findall(r'href="([^"]*)', html) == ["http://127.0.0.1:9/a.png"]


@pytest.mark.parametrize(
    "formula",
    [r"\text{<img src=x onerror=1>}", r"\href{javascript:1}{x}", r"\style{color:red}{x}"],
)
def test_a_formula_runs_nothing_and_links_nowhere(formula):
    html = to_html(f"$${formula}$$")
    assert tags(html) <= ALLOWED_TAGS - {"a"}
    assert not re.search(r"<[^>]* (href|style|onerror)=", html)


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "(a+b)*c*(d+e)",
        "x**2 + y**2",
        "It costs $5 and $10.",
        "From $5-$10, or US$20 and US$30",
        "Between $ 5 and $ 10",
        "echo $HOME and $PATH",
        "snake_case_name",
        "Cheap ($$) or dear ($$$)",
        "$ 5 + $ 3 = $ 8",
        "${HOME}/${USER} and $(pwd)/$(date)",
        "2**n + 3**n, a**b + c**d and 2*π*r",
        r"C:\Users\me\.ssh and \\server\share",
    ],
)
def test_arithmetic_and_prices_stay_as_written(text):
    assert shown(text) == text


@pytest.mark.parametrize(
    ("text", "symbols", "display"),
    [
        (r"\(\pi r^2\)", "πr2", "inline"),
        (r"$\{1, 2\}$", "{1,2}", "inline"),
        (r"$a_1*b_2*c$", "a1*b2*c", "inline"),
        (r"$x < y$", "x<y", "inline"),
        ("So $$42$$.", "So 42.", "block"),
        (r"\(20% + 1\)", "20%+1", "inline"),
        (r"$\text{<EOS>}$", "<EOS>", "inline"),
        (r"$$\begin{aligned}x&=1\\y&=2\end{aligned}$$", "x=1y=2", "block"),
        (r"\[\frac{a}{b}\]", "ab", "block"),
        ("$$\nx\n= y\n+ 1\n$$", "x=y+1", "block"),
    ],
)
def test_maths_is_typeset(text, symbols, display):
    assert f'<math display="{display}">' in to_html(text)
    assert shown(text) == symbols


@pytest.mark.parametrize(
    "text", [r"$\frac{1$", r"$\begin{odd}a&b\end{odd}$", r"$\newcommand{\a}{\a\a}\a$"]
)
def test_a_formula_that_cannot_be_typeset_is_shown_as_written(text):
    assert shown(text) == text


def test_emphasis_still_works_beside_products():
    assert to_html("*a* and **b**: 2*3") == "<p><em>a</em> and <strong>b</strong>: 2*3</p>\n"
    assert "<strong>bold</strong>er" in to_html("**bold**er")
    assert shown(r"It costs $20. Match `^\d+$`") == r"It costs $20. Match ^\d+$"


def test_an_address_becomes_a_link_and_a_file_name_does_not():
    links = re.findall(r'href="([^"]*)', to_html("See https://example.org/a_b_c, and setup.py."))
    assert links == ["https://example.org/a_b_c"]


def test_code_is_highlighted_and_a_table_keeps_its_alignment():
    assert '<span class="keyword">def</span>' in to_html("```python\ndef f(): pass\n```")
    assert '<td class="right">1</td>' in to_html("| a |\n|--:|\n| 1 |")


@settings(max_examples=50)
@given(st.text("ab <>&$*\\\"'#\n\t", max_size=40), st.sampled_from(["python", "html", "sh", "?"]))
def test_highlighting_never_changes_the_code(code, language):
    assert shown(f"```{language}\nx{code}x\n```") == f"x{code}x"


def test_a_bar_in_code_or_a_formula_costs_a_table_no_cell():
    table = "| a | b |\n|---|---|\n| $P(A|B)$ | one |\n| `x|y` | two |\n| $5 | $6 |"
    assert shown(table).split() == ["a", "b", "P(A|B)", "one", "x|y", "two", "$5", "$6"]
