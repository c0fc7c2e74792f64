"""The Click group, for apps that mount it in a command of their own."""

from pkgutil import resolve_name

# By name, as in `app.start`: the command line is a layer above this one.
celery = resolve_name("potatoq.cli.group:potatoq")
main = resolve_name("potatoq.cli:main")
