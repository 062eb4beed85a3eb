"""An S3 server on loopback: moto's, with a way to make requests fail or wait."""

import contextlib
import logging
import threading

KEY, SECRET = "dummy-key-id", "dummy-secret"


class Store:
    def __init__(self, cache):
        # Not above: a job imports its test's module, and has no use for these.
        import boto3
        from moto.s3.models import s3_backends
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        s3_backends.reset()  # all servers of a process share their objects
        self._application = create_backend_app("s3")
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        # It gets each request's method and path. What it returns, if anything, is the status.
        self.on_request = lambda method, path: None
        # The method, path and size of the body of each request that was served, or of its answer.
        self.traffic = []
        endpoint = f"http://127.0.0.1:{self.server.server_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "XDG_CACHE_HOME": str(cache),
        }
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )  # fmt: skip

    def _serve(self, request, respond):
        if status := self.on_request(request["REQUEST_METHOD"], request["PATH_INFO"]):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        answer = b"".join(self._application(request, respond))
        size = int(request.get("CONTENT_LENGTH") or 0) or len(answer)
        self.traffic.append((request["REQUEST_METHOD"], request["PATH_INFO"], size))
        return [answer]

    def moved(self, method, word):
        """The bytes of those requests whose path has that word."""
        return sum(size for verb, path, size in self.traffic if verb == method and word in path)

    def write(self, key, data=b""):
        self.client.put_object(Bucket="runs", Key=key, Body=data)

    def contents(self, prefix):
        return {key: self.read(prefix + key) for key in self.keys(prefix)}

    def keys(self, prefix):
        found = self.client.list_objects_v2(Bucket="runs", Prefix=prefix).get("Contents", [])
        return [each["Key"].removeprefix(prefix) for each in found]

    def read(self, key):
        return self.client.get_object(Bucket="runs", Key=key)["Body"].read()


@contextlib.contextmanager
def object_store(cache):
    """It has the bucket `runs`."""
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    store = Store(cache)
    threading.Thread(target=store.server.serve_forever, args=[0.05], daemon=True).start()
    try:
        store.client.create_bucket(Bucket="runs")
        yield store
    finally:
        store.server.shutdown()
