"""Takes URLs apart, to show them without their credentials."""

WEB = ("http://", "https://")
# Their host is a bucket, which has no port.
_BUCKETS = ("s3", "s3a", "gs", "gcs")


def links_of(url: str) -> list[str]:
    """More than one in a chain such as `zip://*.csv::s3://bucket/all.zip`."""
    if url.startswith(WEB) or "::" not in url:
        return [url]
    link, _, rest = url.partition("::")
    return [link, *links_of(rest)]


def has_unescaped_password(link: str) -> bool:
    """Whether a `/`, `?`, `#` or bracket in a password has made the user's name look like the host."""
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(link)
    except ValueError:
        return "@" in link
    host, colon, port = parts.netloc.rpartition("@")[2].rpartition("]")[2].partition(":")
    is_port = port.isdigit() and parts.scheme not in _BUCKETS
    return bool(colon) and not is_port and host != "arn" and "@" in link.partition(parts.netloc)[2]


def secrets_of(link: str) -> dict[str, str]:
    """The parts that `without_secrets` drops, each with what to show in its place."""
    secrets = {}
    if query := link.partition("?")[2]:
        secrets[f"?{query}"] = "?..."
    if user := link.partition("://")[2].partition("/")[0].rpartition("@")[0]:
        secrets[f"{user}@"] = ""
    return secrets


def without_secrets(url: str) -> str:
    """Drops the user, password and query of each link."""
    return "::".join(_link_without_secrets(link) if "://" in link else link for link in links_of(url))


def _link_without_secrets(link: str) -> str:
    from urllib.parse import urlsplit

    scheme, _, rest = link.partition("://")
    if has_unescaped_password(link):
        before, _, after = rest.partition("@")
        return f"{scheme}://{'...' if '?' in before or '@' in after else after.partition('?')[0]}"
    try:
        parts = urlsplit(f"//{rest}", allow_fragments=link.startswith(WEB))
    except ValueError:  # A pattern's brackets stand where a host would.
        return link.partition("?")[0]
    # Outside the web, what follows a `?` may be the rest of a name or a pattern.
    cut = "?..." if "?" in rest and not link.startswith(WEB) else ""
    return f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}{cut}"
