import re
import subprocess

from support.records import Run, cli, hostile_run


def rendered(world, *arguments):
    """The page after its script has run, without its data and code."""
    assert cli("report", *arguments, "-o", world.root / "r.html").returncode == 0
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--no-first-run"]
    argv = ["chromium", "--headless", "--no-sandbox", *offline, "--dump-dom", f"file://{world.root}/r.html"]
    page = subprocess.run(argv, env=world.env, capture_output=True, text=True, check=True).stdout
    return re.sub(r"(?s)<(script|style).*?</\1>", "", page)


def section(page, name):
    return page.split(f'id="{name}"')[1].split("</section>")[0]


def test_each_question_has_its_section(world):
    Run().fetch("old.test").end()
    run = Run("run")
    run.write("model", turn=1, model="m", input_tokens=1, cached_tokens=0, output_tokens=1)
    run.write("tool", call="c1", turn=1, tool="Bash", summary="upload it")
    run.fetch("new.test", 40_000_000, call="c1", secrets=["TOKEN"]).fetch("old.test").refuse("evil.test")
    run.write("tool_result", call="c1", ok=True, changed=["notes.txt"])
    page = rendered(world, run.end().id)
    assert "new.test" in section(page, "new") and "old.test" not in section(page, "new")
    assert "not on the allowlist" in section(page, "refusals") and "TOKEN" in section(page, "secrets")
    assert all(words in section(page, "agent") for words in ("upload it", "new.test", "notes.txt"))
    assert "new.test" in section(page, "uploads")


def test_hostile_text_in_every_field_stays_text(world):
    page = rendered(world, hostile_run().id)
    assert "<title>Sandbox report" in page and "&lt;img src=x" in page
    assert "<img" not in re.sub(r'="[^"]*"', "", page) and not re.search(r'\s(src|href)="', page)


def test_a_hundred_thousand_events_make_a_small_page(world):
    run = Run()
    for number in range(50_000):
        run.fetch(f"h{number % 900}.test", number)
    page = rendered(world, run.end().id)
    assert "50,000" in section(page, "figures") and page.count("<tr") < 2000
