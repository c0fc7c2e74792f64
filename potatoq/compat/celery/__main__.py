"""Where `python -m celery` and Celery's own script start."""

from potatoq.compat.celery.bin.celery import main as main

if __name__ == "__main__":
    main()
