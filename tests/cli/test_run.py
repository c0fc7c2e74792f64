import signal
import sys

WHOSE_CELERY = "import celery; print(celery.__name__)"
OURS = "potatoq.compat.celery\n"


def run(processes, *command, **options):
    return processes.run("potatoq", "run", "--", *command, **options)


def test_the_alias_reaches_a_commands_subprocesses(processes):
    assert run(processes, "sh", "-c", f"python -c '{WHOSE_CELERY}'").stdout == OURS


def test_the_users_own_sitecustomize_still_runs(processes):
    path = processes.write("site/sitecustomize.py", "MINE = 1").parent
    done = run(
        processes,
        "python",
        "-c",
        f"from sitecustomize import MINE; {WHOSE_CELERY}",
        env={"PYTHONPATH": str(path)},
    )
    assert (done.stdout, done.stderr) == (OURS, "")


def test_every_way_to_start_celery_starts_potatoq(processes):
    celerys_own_script = f"{sys.prefix}/bin/celery"
    commands = f"celery --version; {celerys_own_script} --version; python -m celery --version"
    done = run(processes, "sh", "-ec", commands)
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["potatoq"] * 3
    assert done.stderr == ""


def test_the_celery_command_needs_no_celery_on_the_path(processes):
    done = processes.run(sys.executable, "-m", "potatoq", "run", "celery", "--version", env={"PATH": "/bin"})
    assert done.stdout.startswith("potatoq ")


def test_arguments_and_the_exit_code_pass_through(processes):
    done = run(
        processes, "python", "-c", "import sys; print(sys.argv[1:]); exit(7)", "-A", "$HOME;", check=False
    )
    assert (done.returncode, done.stdout) == (7, "['-A', '$HOME;']\n")


def test_signals_reach_the_command_itself(processes):
    command = processes.potatoq(
        "run", "python", "-c", "import os, signal; print(os.getpid()); signal.pause()"
    )
    command.wait_for_log(f"{command.pid}\n")
    assert command.stop() == -signal.SIGTERM


def test_an_interpreter_without_potatoq_runs_as_before(processes):
    processes.run("python", "-m", "venv", "--without-pip", "bare")
    done = run(processes, "bare/bin/python", "-c", "print('fine')", env={"PYTHONPATH": ""})
    assert (done.stdout, done.stderr) == ("fine\n", "")


def test_a_missing_command_is_one_message(processes):
    done = run(processes, "no-such-program", check=False)
    assert done.returncode == 127
    assert done.stderr.startswith("Error: Cannot run 'no-such-program'")


def test_only_a_typed_flag_overrides_the_commands_broker(processes):
    show = ("sh", "-c", "echo $CELERY_BROKER_URL")
    assert run(processes, *show, env={"BROKER_URL": "memory://"}).stdout == "\n"
    assert processes.run("potatoq", "-b", "memory://", "run", "--", *show).stdout == "memory://\n"
