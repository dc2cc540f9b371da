"""A plain client for each emulator, so that tests do not judge rclone's work by asking rclone."""

import base64
import hmac
from urllib.parse import quote
from xml.etree import ElementTree

import httpx

LOOPBACK = "127.0.0.1"
BUCKET = "models"
AZURITE_ACCOUNT = "devstoreaccount1"
# No secret: every Azurite has this key, and its documentation prints it.
AZURITE_KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="


class _HttpStore:
    def __init__(self, port):
        self.port = port
        self._web = httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=120, trust_env=False)

    def close(self):
        self._web.close()

    def _request(self, method, path, params=None, *, may_be_missing=False, **options):
        reply = self._web.request(method, path, params=params, **options)
        if may_be_missing and reply.status_code == httpx.codes.NOT_FOUND:
            return None
        return reply.raise_for_status()


class GcsStore(_HttpStore):
    url = f"gs://{BUCKET}"
    _OBJECTS = f"/storage/v1/b/{BUCKET}/o"

    @property
    def connection(self):
        extra = {"is_anonymous": True, "endpoint_url": f"http://localhost:{self.port}/storage/v1/"}
        return {"conn_type": "google_cloud_platform", "extra": extra}

    def create_bucket(self):
        self._request("POST", "/storage/v1/b", json={"name": BUCKET})

    def read(self, path):
        reply = self._request("GET", self._object(path), {"alt": "media"}, may_be_missing=True)
        return reply.content if reply else None

    def write(self, path, content):
        self._request("POST", f"/upload{self._OBJECTS}", {"uploadType": "media", "name": path}, content=content)

    def delete(self, path):
        self._request("DELETE", self._object(path), may_be_missing=True)

    def paths(self):
        return sorted(self._names(self._OBJECTS))

    def buckets(self):
        return sorted(self._names("/storage/v1/b"))

    def unfinished(self):
        """The paths of which it holds parts."""
        return sorted({path.partition(".mayfly-pieces/")[0] for path in self.paths() if ".mayfly-pieces/" in path})

    def _object(self, path):
        return f"{self._OBJECTS}/{quote(path, safe='')}"

    def _names(self, collection):
        page = {"nextPageToken": ""}
        while "nextPageToken" in page:
            page = self._request("GET", collection, {"pageToken": page["nextPageToken"]}).json()
            yield from (item["name"] for item in page.get("items") or ())


def account_signature():
    """A shared access signature for the whole account, which spares us signing each request."""
    fields = {"sp": "rwdlc", "ss": "b", "srt": "sco", "st": "", "se": "2999-01-01", "sip": "", "spr": ""}
    fields["sv"] = "2019-12-12"
    signed = "\n".join([AZURITE_ACCOUNT, *fields.values(), ""])
    digest = hmac.digest(base64.b64decode(AZURITE_KEY), signed.encode(), "sha256")
    return {name: value for name, value in fields.items() if value} | {"sig": base64.b64encode(digest).decode()}


class AzureStore(_HttpStore):
    url = f"az://{AZURITE_ACCOUNT}/{BUCKET}"

    @property
    def connection(self):
        host = f"http://localhost:{self.port}/{AZURITE_ACCOUNT}"
        return {"conn_type": "wasb", "login": AZURITE_ACCOUNT, "password": AZURITE_KEY, "host": host}

    def create_bucket(self):
        self._request("PUT", BUCKET, {"restype": "container"})

    def read(self, path):
        reply = self._request("GET", f"{BUCKET}/{path}", may_be_missing=True)
        return reply.content if reply else None

    def write(self, path, content):
        self._request("PUT", f"{BUCKET}/{path}", content=content, headers={"x-ms-blob-type": "BlockBlob"})

    def delete(self, path):
        self._request("DELETE", f"{BUCKET}/{path}", may_be_missing=True)

    def paths(self):
        return sorted(self._names(BUCKET, {"restype": "container"}))

    def buckets(self):
        return sorted(self._names("", {}))

    def unfinished(self):
        with_them = self._names(BUCKET, {"restype": "container", "include": "uncommittedblobs"})
        return sorted(set(with_them) - set(self.paths()))

    def _request(self, method, path, params=None, **options):
        signed = account_signature() | (params or {})
        return super()._request(method, f"/{AZURITE_ACCOUNT}/{quote(path)}", signed, **options)

    def _names(self, collection, params):
        params = params | {"comp": "list"}
        while True:
            page = ElementTree.fromstring(self._request("GET", collection, params).content)
            yield from (name.text for name in page.iterfind("*/*/Name"))
            params["marker"] = page.findtext("NextMarker")
            if not params["marker"]:
                return


class S3Store:
    url = f"s3://{BUCKET}"
    _KEY_ID, _SECRET, _REGION = "emulator-key-id", "emulator-secret-key", "us-east-1"

    def __init__(self, port):
        import boto3  # slow, and only this store needs it
        from botocore.config import Config

        self.port = port
        session = boto3.Session(self._KEY_ID, self._SECRET, region_name=self._REGION)
        config = Config(proxies={}, defaults_mode="legacy")  # the mode "auto" would ask a metadata address
        self._client = session.client("s3", endpoint_url=f"http://{LOOPBACK}:{port}", config=config)

    def close(self):
        self._client.close()

    @property
    def connection(self):
        extra = {"endpoint_url": f"http://localhost:{self.port}", "region_name": self._REGION}
        return {"conn_type": "aws", "login": self._KEY_ID, "password": self._SECRET, "extra": extra}

    def create_bucket(self):
        self._client.create_bucket(Bucket=BUCKET)

    def read(self, path):
        try:
            return self._client.get_object(Bucket=BUCKET, Key=path)["Body"].read()
        except self._client.exceptions.NoSuchKey:
            return None

    def write(self, path, content):
        self._client.put_object(Bucket=BUCKET, Key=path, Body=content)

    def delete(self, path):
        self._client.delete_object(Bucket=BUCKET, Key=path)

    def paths(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", ()))

    def buckets(self):
        return sorted(bucket["Name"] for bucket in self._client.list_buckets()["Buckets"])

    def unfinished(self):
        return sorted({each["Key"] for each in self._client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())})
