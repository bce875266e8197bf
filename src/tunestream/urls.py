"""URLs without the parts in which credentials travel: user, password and query."""

import re
from urllib.parse import quote, unquote, urlsplit

_WHOLE_URL = re.compile(r"(\w+::)*[\w+.-]+://")
_URL_WORD = re.compile(r"""\b([A-Za-z][\w+]{1,20}):/(?:/|(?=[^\s/]*[.@]))([^\s'"]+)""")
"""Also with one slash, as `Path` leaves it."""
_ENCODED_URL = re.compile(r"%3A(//|%2F%2F)|://.*%3F", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.(jsonl?|[ct]sv|parquet|arrow|txt|xlsx|gz|bz2|xz|zst|zip)$", re.IGNORECASE)
_REQUEST_PATH = re.compile(r"(?<=url: )(/[^?]*)\?.*")
"""As urllib3 names a URL in its errors."""


def redact(text: str) -> str:
    """`text` is a URL, a chain of them as fsspec takes it, or a message that quotes some.

    A URL may hold spaces and quotes, so in a message it is taken to reach to the end of its line.
    """
    if _WHOLE_URL.match(text):
        return _public(text)
    lines = (unquote(line) if _ENCODED_URL.search(line) else line for line in text.split("\n"))
    return "\n".join(_REQUEST_PATH.sub(r"\1", _public(line)) for line in lines)


def redact_words(message: str) -> str:
    """Takes each URL to end at a space or a quote, and so leaves the rest of the message alone."""
    return _URL_WORD.sub(lambda found: _public(f"{found[1]}://{found[2]}"), message)


def _public(text: str) -> str:
    scheme, separator, rest = text.partition("://")
    if not separator:
        return text
    # Quoted, since urlsplit drops tabs, refuses stray brackets, and would end a password at a "#".
    parts = urlsplit("//" + quote(rest, safe=":/?@", errors="surrogatepass"))
    host, path, query = (
        unquote(part, errors="surrogatepass")
        for part in (parts.netloc.rpartition("@")[2], parts.path, parts.query)
    )
    after_host = path + f"?{query}" * ("?" in rest)
    if _is_the_start_of_a_password(host) and "@" in after_host.partition("://")[0]:
        return _public(f"{scheme}://{after_host.partition('@')[2]}")
    # A file system takes "?" for any one character, and a chain or a message may hold further URLs.
    is_web = scheme.lower().endswith(("http", "https"))
    has_query = is_web or "=" in query.partition("::")[0] or bool(query and _FILE_NAME.search(path))
    return f"{scheme}://{_public(host + (path if has_query else after_host))}"


def _is_the_start_of_a_password(host: str) -> bool:
    """One with a "/" or a "?" in it, which leaves "user:pass" where a host and its port belong."""
    _, colon, port = host.rpartition("]")[2].partition(":")
    return bool(colon) and not re.match(r"\d+(\W|$)|:", port)
