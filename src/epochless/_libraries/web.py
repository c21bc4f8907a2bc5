"""Clients of web servers, buckets and databases."""

from epochless._libraries.library import Library

# Each with the classes that its makers say threads may share.
_CLIENTS = {
    "aiohttp": "",
    "azure": "storage.blob.BlobServiceClient storage.blob.ContainerClient storage.blob.BlobClient",
    "botocore": "client.*",
    "gcsfs": "GCSFileSystem core.GCSFileSystem",
    "httpcore": "ConnectionPool",
    "httpx": "Client",
    "minio": "Minio",
    "pymongo": "MongoClient database.Database collection.Collection",
    "redis": "Redis RedisCluster ConnectionPool",
    "s3fs": "S3FileSystem",
    "sqlalchemy": "Engine",
    "urllib3": "PoolManager ProxyManager HTTPConnectionPool HTTPSConnectionPool",
    "valkey": "Valkey ValkeyCluster ConnectionPool",
}
_FILE_SYSTEMS = "local.LocalFileSystem", "memory.MemoryFileSystem", "http.HTTPFileSystem"

LIBRARIES = [
    *(Library(package, is_client=True, shareable=(*names.split(),)) for package, names in _CLIENTS.items()),
    Library("fsspec", shareable=tuple(f"implementations.{name}" for name in _FILE_SYSTEMS)),
    Library("google", shareable=("cloud.storage.Client", "cloud.storage.Bucket")),
    Library("urllib", shareable=("request.OpenerDirector",)),
    Library("http", inner_state={"CookieJar": {"_now"}, "CookiePolicy": {"_now"}}),  # the second of the latest request
    Library(
        "requests",
        inner_state={"HTTPAdapter": {"poolmanager", "proxy_manager"}},
        no_part_of_a_sample={"Session": {"cookies"}},
        shareable=("Session", "adapters.HTTPAdapter"),
    ),
]
