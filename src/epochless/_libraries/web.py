"""Clients of web servers, buckets and databases."""

from epochless._libraries.library import Library

_CLIENTS = "aiohttp azure botocore gcsfs httpcore httpx minio pymongo redis s3fs sqlalchemy urllib3 valkey"

LIBRARIES = [
    *(Library(package, is_client=True) for package in _CLIENTS.split()),
    *(Library(package, is_shareable=True) for package in ("boto3", "fsspec", "google", "urllib")),
    Library("http", inner_state={"CookieJar": {"_now"}, "CookiePolicy": {"_now"}}),  # the second of the latest request
    Library(
        "requests",
        inner_state={"HTTPAdapter": {"poolmanager", "proxy_manager"}},
        no_part_of_a_sample={"Session": {"cookies"}},
        is_shareable=True,
    ),
]
