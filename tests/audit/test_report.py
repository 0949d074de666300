import re
import subprocess

from support.records import Run, cli, hostile_run


def rendered(env, *arguments):
    """The page after its script has run, without its data and code."""
    assert cli("report", *arguments, "-o", env.root / "r.html").returncode == 0
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--no-first-run"]
    argv = ["chromium", "--headless", "--no-sandbox", *offline, "--dump-dom", f"file://{env.root}/r.html"]
    page = subprocess.run(argv, env=env.environ, capture_output=True, text=True, check=True).stdout
    return re.sub(r"(?s)<(script|style).*?</\1>", "", page)


def section(page, name):
    return page.split(f'id="{name}"')[1].split("</section>")[0]


def test_each_question_has_its_section(env):
    Run().fetch("old.test").end()
    run = Run("run")
    run.write("model", turn=1, model="m", input_tokens=1, cached_tokens=0, output_tokens=1)
    run.write("tool", call="c1", turn=1, tool="Bash", summary="upload it")
    run.fetch("new.test", 40_000_000, call="c1", secrets=["TOKEN"]).fetch("old.test").refuse("evil.test")
    run.write("tool_result", call="c1", ok=True, changed=["notes.txt"])
    page = rendered(env, run.end().id)
    assert "new.test" in section(page, "new") and "old.test" not in section(page, "new")
    assert "not on the allowlist" in section(page, "refusals") and "TOKEN" in section(page, "secrets")
    assert all(words in section(page, "agent") for words in ("upload it", "new.test", "notes.txt"))
    assert "new.test" in section(page, "uploads")


def test_hostile_text_in_every_field_stays_text(env):
    page = rendered(env, hostile_run().id)
    assert "<title>Sandbox report" in page and "&lt;img src=x" in page
    assert "<img" not in re.sub(r'="[^"]*"', "", page) and not re.search(r'\s(src|href)="', page)


def test_a_hundred_thousand_events_make_a_small_page(env):
    run = Run()
    for number in range(50_000):
        run.fetch(f"h{number % 900}.test", number)
    page = rendered(env, run.end().id)
    assert "50,000" in section(page, "figures") and page.count("<tr") < 2000
