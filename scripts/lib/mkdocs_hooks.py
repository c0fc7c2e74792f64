def on_page_content(html: str, **_: object) -> str:
    """Code in a table needs its pipes escaped on GitHub, and MkDocs would show the backslashes."""
    return html.replace("\\|", "|")
