- id: potatoq-doctor
  name: potatoq doctor
  description: Find where a Celery app can lose or repeat tasks.
  entry: potatoq doctor
  language: python
  # Settings, tasks and commands are judged together, so the whole project is read.
  pass_filenames: false
  files: '\.(py|ya?ml|toml|service|sh|conf|ini)$|Procfile|Dockerfile'
