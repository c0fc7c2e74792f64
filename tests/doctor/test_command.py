"""Formats, exit codes, silencing and bad input."""
# ruff: noqa: E501

import ast
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from potatoq.doctor.audit import audit
from potatoq.doctor.facts import Support
from potatoq.doctor.reading.files import MAX_BYTES, Files
from potatoq.doctor.reading.source import read_source
from potatoq.doctor.report import as_json
from tests.doctor import reference

ROOT = Path(__file__).parents[2]
CONFIG = """\
# Café
broker_url = "redis://:hunter2@cache/0"
if True:
    task_ack_late = True
accept_content = ["pickle"]
"""
SAFE = "broker_url = 'redis://a'\ntask_acks_late = task_reject_on_worker_lost = True\n"


def test_the_manuals_example_gives_the_report_that_it_shows(doctor):
    manual = (ROOT / "docs/doctor.md").read_text()
    config, report = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", manual, re.DOTALL).groups()
    assert doctor.write({"celeryconfig.py": config}).run("celeryconfig.py").stdout == report


def test_the_rule_reference_is_current():
    manual = (ROOT / "docs/doctor.md").read_text()
    assert manual == reference.page(manual), "Run: python -m tests.doctor.reference"


def test_nothing_in_a_project_is_run(doctor):
    doctor.write({"celeryconfig.py": "import missing\nopen('ran', 'w')\nraise SystemExit\n" + CONFIG})
    assert doctor.findings("pickle-accepted")
    assert not (doctor.directory / "ran").exists()


def test_json_has_the_promised_keys_and_the_worst_risk_first(doctor):
    findings = doctor.write({"celeryconfig.py": CONFIG}).report()["findings"]
    (ignored,) = [finding for finding in findings if finding["rule"] == "ignored-setting"]
    assert (
        ignored.items()
        >= {"severity": "error", "setting": "task_ack_late", "file": "celeryconfig.py", "line": 4}.items()
    )
    assert "task_acks_late" in ignored["message"] and ignored["fix"] == "Rename it to task_acks_late."
    severities = [finding["severity"] for finding in findings if finding["part"] == "risk"]
    assert severities == sorted(severities, key=["error", "warning", "note"].index)


def test_sarif_has_a_rule_and_a_location_for_each_result(doctor):
    sarif = json.loads(doctor.write({"my app/celeryconfig.py": CONFIG}).run("--format", "sarif").stdout)
    (run,) = sarif["runs"]
    assert sarif["version"] == "2.1.0"
    assert {result["ruleId"] for result in run["results"]} == {
        rule["id"] for rule in run["tool"]["driver"]["rules"]
    }
    (pickle,) = [result for result in run["results"] if result["ruleId"] == "pickle-accepted"]
    location = {"artifactLocation": {"uri": "my%20app/celeryconfig.py"}, "region": {"startLine": 5}}
    assert (pickle["level"], pickle["locations"]) == ("error", [{"physicalLocation": location}])


@pytest.mark.parametrize(
    ("config", "arguments", "code"),
    [
        (SAFE, [], 0),
        (SAFE, ["--fail-on", "warning"], 1),
        (CONFIG, [], 1),
        (CONFIG, ["--fail-on", "never"], 0),
        (SAFE, ["missing.py"], 2),
        (SAFE, ["--format", "xml"], 2),
        (SAFE, ["--explain", "early-akc"], 2),
        (SAFE, ["--management-url", "http://mq"], 2),
    ],
)
def test_the_exit_code_tells_findings_from_a_wrong_call(doctor, config, arguments, code):
    assert doctor.write({"celeryconfig.py": config}).run(*arguments).exit_code == code


def test_explain_gives_the_consequence_the_fix_and_what_potatoq_does(doctor):
    output = doctor.run("--explain", "early-ack").stdout
    assert all(text in output for text in ("loses it", "- Fix: ", "- Potatoq: Acknowledges"))
    assert "Did you mean early-ack?" in doctor.run("--explain", "early-akc").stderr


def test_repeats_are_grouped_until_all_are_asked_for(doctor):
    calls = "".join(f"app.send_task('a', countdown={7200 + number})\n" for number in range(9))
    doctor.write({"shop.py": f"from celery import Celery\napp = Celery(broker='redis://a')\n{calls}"})
    short, whole = doctor.run().stdout, doctor.run("--all").stdout
    assert short.count("error countdown-beyond") == 1 and "and 6 more" in short and "shop.py:11" not in short
    assert "shop.py:11" in whole and "note no-recycling" in whole


@pytest.mark.parametrize(
    ("line", "is_silenced"),
    [
        ("task_time_limt = 1  # potatoq: ignore", True),
        ("task_time_limt = 1  # potatoq: ignore[prefetch, ignored-setting]", True),
        ("# potatoq: ignore[ignored-setting]\ntask_time_limt = 1", True),
        ("task_time_limt = 1  # potatoq: ignore[prefetch]", False),
        ("x = 1  # potatoq: ignore\ntask_time_limt = 1", False),
    ],
)
def test_a_comment_silences_the_findings_of_its_line(doctor, line, is_silenced):
    doctor.write({"celeryconfig.py": SAFE + line})
    assert (doctor.run().exit_code, doctor.report()["silenced"]) == (int(not is_silenced), int(is_silenced))


def test_pyproject_silences_rules_and_excludes_files(doctor):
    table = "[tool.potatoq.doctor]\nignore = ['ignored-setting']\nexclude = ['old']"
    doctor.write({"celeryconfig.py": SAFE + "task_time_limt = 1", "old/tasks.py": "import celery("})
    assert doctor.run().exit_code == 1
    assert doctor.write({"pyproject.toml": table}).run().exit_code == 0


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ("ignore = ['erly-ack']", "Did you mean early-ack?"),
        ("ignore = 'a'", "a list of strings"),
        ("=", "line 2"),
    ],
)
def test_a_mistake_in_pyproject_is_named(doctor, table, advice):
    result = doctor.write({"pyproject.toml": f"[tool.potatoq.doctor]\n{table}"}).run()
    assert result.exit_code == 2 and advice in result.stderr


@pytest.mark.parametrize("form", ["text", "json", "sarif"])
@pytest.mark.parametrize("url", ["redis://:hunter2@a", "sqs://key:hunter2@", "user:hunter2@a", "a:hunter2"])
def test_no_format_shows_a_secret(doctor, form, url):
    config = (
        f"broker_url = result_backend = {url!r}\nredis_pasword = 'hunter2'\nsecurity_key_password = 'hunter2'"
    )
    output = doctor.write({"celeryconfig.py": config}).run("--all", "--format", form).output
    assert "redis_password" in output and "hunter2" not in output


def test_a_name_cannot_act_on_the_terminal(doctor):
    app = "from celery import Celery\napp = Celery()\n@app.task(name='a\\x1b]0;b\\x07')\ndef a(): pass"
    assert r"a\x1b]0;b\x07" in doctor.write({"shop.py": app}).run().stdout


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.replace("# Café", "# coding: latin-1 Café").encode("latin-1"),
        CONFIG.replace("    ", "\t").encode(),
    ],
    ids=["byte-order mark", "CRLF", "coding line", "tabs"],
)
def test_a_file_as_people_save_it_gives_the_same_report(doctor, saved):
    clean = doctor.write({"celeryconfig.py": CONFIG}).report()
    assert doctor.write({"celeryconfig.py": saved}).report() == clean


@pytest.mark.parametrize(
    ("name", "content", "place", "cause"),
    [
        ("tasks.py", "import celery\n\ndef broken(:\n", "tasks.py:3", "Syntax error"),
        ("tasks.py", b"import celery\n\0", "tasks.py:1", "null bytes"),
        ("tasks.py", b"import celery\n" + b"#" * MAX_BYTES, "tasks.py:None", "larger than 2 MiB"),
        (
            "tasks.py",
            "import celery\ncelery.Celery()\nx = " + "+".join("1" * 2000),
            "tasks.py:1",
            "too deeply",
        ),
        ("compose.yml", "a: celery\n b: [\n", "compose.yml:2", "not valid YAML"),
    ],
    ids=["syntax", "binary", "huge", "deep", "yaml"],
)
def test_a_broken_file_is_reported_and_the_others_are_still_audited(doctor, name, content, place, cause):
    doctor.write({"celeryconfig.py": CONFIG, name: content})
    assert doctor.places("unreadable-file") == [place]
    assert cause in doctor.findings("unreadable-file")[0]["message"]
    assert doctor.findings("pickle-accepted")


@pytest.mark.parametrize(
    "files", [{}, {"celeryconfig.py": ""}, {"a.py": "timezone = 'UTC'  # not for celery"}]
)
def test_a_path_without_configuration_never_reads_as_healthy(doctor, files):
    result = doctor.write(files).run()
    assert result.exit_code == 1 and "Verdict: No Celery configuration was found" in result.stdout
    assert [finding["rule"] for finding in doctor.report()["findings"]] == ["no-configuration"]
    assert doctor.write({"celeryconfig.py": SAFE}).findings("no-configuration") == []


def test_circles_and_explosions_end(doctor):
    doubling = "x = 'ab'\ny = [1]\nz = 9\n" + "x += x\ny += y\nz *= z\n" * 60
    config = f"from other import *\nfrom other import a\n{doubling}def f(): return f()\nw = f()\nv = 9**9**9\n{CONFIG}"
    doctor.write(
        {"celeryconfig.py": config, "other.py": "from celeryconfig import *\nfrom celeryconfig import a"}
    )
    assert doctor.findings("pickle-accepted")


def test_the_pre_commit_hook_fails_on_an_error(doctor, processes):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    processes.write("celeryconfig.py", CONFIG)
    process = processes.start(*shlex.split(hook["entry"]))
    assert process.wait() == 1 and "pickle-accepted" in process.log
    assert re.search(hook["files"], "celeryconfig.py")


_ODD_VALUES = st.sampled_from(
    [
        "None",
        "0",
        "-1",
        "1e999",
        "True",
        "''",
        "'a'",
        "'60'",
        "b'a'",
        "[]",
        "[1]",
        "[[]]",
        "{}",
        "{1:2}",
        "{'*':1}",
        "{'*':{'acks_late':[]}}",
        "x",
        "x()",
        "x.y",
        "int",
        "job",
        "{'visibility_timeout':x}",
        "{'visibility_timeout':'a'}",
        "{**x}",
        "timedelta(days=1)",
        "10**400",
        "(lambda:1)",
        "app",
        "Celery",
    ]
)
_NAMES = re.findall(r'"((?:task|worker|broker|result|beat|accept)_\w+)"', "".join(
    path.read_text() for path in sorted((ROOT / "potatoq/doctor").rglob("*.py"))
))  # fmt: skip
_OPTIONS = "name base acks_late time_limit rate_limit autoretry_for retry_kwargs retry_backoff retry_backoff_max max_retries priority"


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.dictionaries(st.sampled_from(sorted(set(_NAMES))), _ODD_VALUES, max_size=12),
    st.dictionaries(st.sampled_from(_OPTIONS.split()), _ODD_VALUES),
    st.sampled_from(["redis://a", "amqp://a"]),
    _ODD_VALUES,
)
def test_values_of_any_type_give_a_report(tmp_path_factory, conf, options, url, delay):
    source = f"""
from datetime import timedelta
from celery import Celery, chord
app = Celery(broker={url!r}, task_acks_late=True)
@app.task({", ".join(f"{name}={value}" for name, value in options.items())})
def job(self): self.retry(countdown={delay}, eta={delay}); chord()
app.conf.update({", ".join(f"{name}={value}" for name, value in conf.items())})
"""
    ast.parse(source)
    path = tmp_path_factory.getbasetemp() / "odd_values.py"
    path.write_text(source)
    files = Files([path])
    report = as_json(audit(read_source(files, Support(lambda *_: True, ())), files))
    assert "today" in report["verdict"] and json.dumps(report)
