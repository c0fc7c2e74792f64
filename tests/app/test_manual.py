import re


def test_the_examples_on_the_tasks_page_run(processes, request):
    page = (request.config.rootpath / "docs/tasks.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 5
    processes.python("\n".join(examples))
