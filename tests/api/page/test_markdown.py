import re
from collections import Counter
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simonlm.api.page.markdown import ALLOWED_TAGS, to_html
from simonlm.errors import BadRequest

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
        "A coffee is $4 here, so enter the price ($)",
        "Profit ($) = Revenue ($)",
        "It costs 20 $ + tax, or 25 $ delivered",
        "20 $ + 5 $ = 25 $",
        "Pay $4 or 5$, about $5-10$, de $5 a 10$",
        "苹果$5，香蕉是$。",
        "From $$5 + tax to $$9",
        "$$ = moderate, $$$ = dear",
        'cp "$1"/"$" $(pwd)$(date)',
        "$5*$6*$7, 2*-3*4, 50%*2*.5 and 5 *2 or 3* 4",
        "*.py, src/*/a.*, **/*.js and lib/**",
        "Call __init__ if __name__ is x_{1} + {y}_{2}",
        "~5 to ~10, and a~~b or c~~d",
        "handlers[0]() and m[1](2) and ![3](4)",
        r"^\d+\.\d+\\ and \[1\] and \(\) and 50\%",
        "&lt; is <, &#36;5 and ?a=1&copy;",
        "https://example.org/a%20b%E2%82%AC",
        "[1]: 42",
        "> 50% pass",
        ">= 3",
        ">>> 1 + 1",
        "x\n=\n5",
        "make \\\nall",
    ],
)
def test_arithmetic_prices_and_names_stay_as_written(text):
    assert shown(text) == text


@pytest.mark.parametrize(
    ("text", "symbols", "display"),
    [
        (r"\(\pi r^2\)", "πr2", "inline"),
        (r"$\{1, 2\}$", "{1,2}", "inline"),
        (r"$a_1*b_2*c$", "a1∗b2∗c", "inline"),
        (r"$x < y$", "x<y", "inline"),
        ("So $$42$$.", "So 42.", "block"),
        (r"\(20% + 1\)", "20%+1", "inline"),
        (r"$\text{<EOS>}$", "<EOS>", "inline"),
        (r"$$\begin{aligned}x&=1\\y&=2\end{aligned}$$", "x=1y=2", "block"),
        (r"\[\frac{a}{b}\]", "ab", "block"),
        ("$$\nx\n= y\n+ 1\n$$", "x=y+1", "block"),
        ("$ 2x + 3 = 7 $", "2x+3=7", "inline"),
        ("$[0, 1)$", "[0,1)", "inline"),
        ("$|x|$", "|x|", "inline"),
        ("$3/4$", "3/4", "inline"),
        ("$42$", "42", "inline"),
        (r"$\log_2 8$", "log2\u20618", "inline"),
        (r"$\text{20% off}$", "20%\xa0off", "inline"),
        (r"$a \not= b$", "a≠b", "inline"),
        (r"\( $5 + \$1,000 \)", "$5+$1,000", "inline"),
        (r"So \[ 2x \] it is", "So 2x it is", "block"),
        (r"$$x \tag{2}$$", "x(2)", "block"),
        (r"\begin{equation}x\end{equation}", "x", "block"),
    ],
)
def test_maths_is_typeset(text, symbols, display):
    assert {"inline": "<math>", "block": '<math display="block">'}[display] in to_html(text)
    assert shown(text) == symbols


@pytest.mark.parametrize(
    "text",
    [
        r"$$ x = 1 \\ y = 2 $$",
        r"\(x = 1 \newline y = 2\)",
        r"\[ x &= 1 \\[2pt] y &= 2 \]",
        r"$$\begin{equation*} x = 1 \\ y = 2 \end{equation*}$$",
        "So:\n\\begin{align}\nx &= 1 \\\\\ny &= 2\n\\end{align}",
    ],
)
def test_a_formulas_rows_stay_apart(text):
    rows = re.findall("<mtr>(.*?)</mtr>", to_html(text))
    assert [re.sub("<[^>]*>", "", row) for row in rows] == ["x=1", "y=2"]


@pytest.mark.parametrize(
    "text",
    [
        r"$\frac{1$",
        r"$\begin{odd}a&b\end{odd}$",
        r"$\newcommand{\a}{\a\a}\a$",
        r"$\unknown{1}$",
        r"$$\boxed{x = 1 \\ y = 2}$$",
        r"$$x \tag{1} \tag{2}$$",
        r"\(2^10\)",
        r"\(10^-3\)",
        r"\(1 1/2\)",
        r"\(2 \times 3 apples\)",
        r"\(x = ~5\)",
        r"\[ Total cost = 2 \times 3 \]",
        pytest.param(f"${'{' * 1900}x{'}' * 1900}$", id="deep"),
    ],
)
def test_a_formula_that_cannot_be_typeset_is_shown_as_written(text):
    assert shown(text) == text


def test_emphasis_still_works_beside_products():
    assert "<em>a</em> and <strong>b</strong>: 2*3" in to_html("*a* and **b**: 2*3")
    assert "<em>so 2*3 is 6</em>" in to_html("*so 2*3 is 6*")
    assert shown("**a**/**b**, $**5**, (_c_), ***d***, ~~e~~, 是**粗体**的") == (
        "a/b, $5, (c), d, e, 是粗体的"
    )
    assert shown(r"\$5, a\_b and \*c\*") == "$5, a_b and *c*"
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
    assert shown("| a | b |\n|---|---|\n| $5 | 6$ |").split() == ["a", "b", "$5", "6$"]
    assert shown(table).split() == ["a", "b", "P(A|B)", "one", "x|y", "two", "$5", "$6"]


def test_a_table_keeps_the_cells_that_its_header_lacks():
    table = "> | a | b |\n> |---|---|\n> | 1 | 2 | 3 |\n> | $\\|x\\|$ | c \\| d |\n> | 4 |"
    cells = [re.sub("<[^>]*>", "", cell) for cell in re.findall("<td>(.*)</td>", to_html(table))]
    assert cells == ["1", "2 | 3", r"$\|x\|$", "c | d", "4", ""]


@pytest.mark.parametrize(
    ("text", "markers"),
    [
        ("$100\n- $20 discount\n+ $8 tax", ["-", "+"]),
        ("1. a\n1. b\n5. c\n\n007) d", ["1.", "1.", "5.", "007)"]),
        ("12\n* 3", ["*"]),
        ("* a\n  * 2\n* b", ["•", "*", "•"]),
    ],
)
def test_a_list_keeps_its_signs_and_numbers(text, markers):
    assert re.findall('class="marker">(.*?) <', to_html(text)) == markers


def test_a_link_hides_nothing_but_its_address():
    assert shown("[a](https://b.org/c_(d)) [](https://e.org)") == "a https://e.org"
    for text in ('[a](https://b.org "5 c")', 'See [1].\n\n[1]: https://b.org "Title"'):
        assert shown(text).split() == text.split()
        assert 'href="https://b.org"' in to_html(text)


def test_a_line_under_a_sum_is_drawn_and_a_quotation_is_still_one():
    assert tags(to_html("12\n30\n---\n42\n===")) == {"p", "br", "hr"}
    assert tags(to_html("> Words\n> 5 more")) == {"blockquote", "p", "br"}


def test_what_is_nested_too_deeply_to_render_is_left_to_plain_text():
    with pytest.raises(BadRequest, match="plain text"):
        to_html("- " * 60 + "5")


MARK = re.compile("[-+=<%×$€£0-9]")
DRAWN_AS_A_LINE = re.compile(r"^[ >]*(?:(?:[-+*]|\d+[.)]) +)*(?:(?:- *){3,}|={3,} *)$", re.M)
FRAGMENTS = [
    *'0123456789-+=<>%×$€£*_~`#|\\[](){}^&!:.,"',
    *(" ", " ", "\n", "\n", "\n\n", "    ", "x", "tax", "**", "~~", "$$", "```", "](", "]: "),
    *("- ", "+ ", "* ", "1. ", "7) ", "> ", "# ", "&#36;", "&lt;", "\n|a|b|\n|:-:|:-:|\n"),
    *(r"\(", r"\)", r"\[", r"\]", r"\\", r"\frac", r"\text{", r"\tag{", r"\boxed{", r"\sqrt"),
]
PIECES = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join)
AROUND = ["{}", "${}$", "$${}$$", r"\({}\)", "[{}]", "({})", '[a](http://b "{}")', "\n{}\n"]
REPLIES = st.lists(st.builds(str.format, st.sampled_from(AROUND), PIECES), max_size=5).map("".join)


@settings(max_examples=600)
@given(REPLIES)
def test_no_digit_sign_or_currency_mark_goes_missing(reply):
    html = to_html(reply)
    written = Counter(MARK.findall(DRAWN_AS_A_LINE.sub("", reply.replace("|:-:|:-:|", ""))))
    # Only a formula's own delimiters may go.
    written["$"] -= 2 * html.count("<math>") + 4 * html.count("<math display")
    text = unescape(re.sub(r'<pre data-label="([^"]*)">|<[^>]*>', r"\1", html))
    assert not written - Counter(text.replace("−", "-"))


STYLES = [["${}", "US${}", "-${}", "(${})", "${}/kg", "{} ($)"], ["$ {}"], ["{}$"], ["{} $"]]
JOINTS = [" + ", "-", " = ", " * ", " to ", ", ", " + tax, or ", ". So ", " < ", "\n", " × 2 = "]


@settings(max_examples=300)
@given(st.sampled_from(STYLES), st.integers(2, 4), st.randoms())
def test_a_sentence_of_prices_stays_as_written(style, count, random):
    sentence = "Pay "
    for _ in range(count):
        amount = random.choice(["5", "20", "4.99", "1,000", "3k"])
        sentence += random.choice(style).format(amount) + random.choice(JOINTS)
    assert shown(f"{sentence}all") == f"{sentence}all"
