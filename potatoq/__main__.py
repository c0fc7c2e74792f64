"""`python -m potatoq`."""

from potatoq.cli import main

if __name__ == "__main__":
    main()
