"""
The process behind `pulumi-resource-gcp` and `pulumi-resource-azure-native`. It logs in as the real one would and hands
each call to its stand-in cloud, whose address is fixed in the script that starts it. It retries nothing.
"""

import importlib.metadata
import json
import os
import signal
import ssl
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import empty_pb2, json_format, struct_pb2
from pulumi.runtime.proto import plugin_pb2, provider_pb2, provider_pb2_grpc, status_pb2

from tests.standins.logins import LOGINS, LoginError


def _plain(struct):
    """The wire has only floats."""
    text = json.dumps(json_format.MessageToDict(struct))
    return json.loads(text, parse_float=lambda number: int(float(number)) if number.endswith(".0") else float(number))


def _struct(values):
    return json_format.ParseDict(values, struct_pb2.Struct())


def _token_in(urn):
    return urn.split("::")[2].rpartition("$")[2]


class Provider(provider_pb2_grpc.ResourceProviderServicer):
    def __init__(self, package, url, ca_file):
        self._package, self._url, self._config = package, url, {}
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(ca_file)
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )

    def GetPluginInfo(self, request, context):
        return plugin_pb2.PluginInfo(version=importlib.metadata.version(f"pulumi-{self._package}"))

    def CheckConfig(self, request, context):
        return provider_pb2.CheckResponse(inputs=request.news)

    def DiffConfig(self, request, context):
        return provider_pb2.DiffResponse(changes=provider_pb2.DiffResponse.DIFF_NONE)

    def Configure(self, request, context):
        self._config = _plain(request.args)
        self._log_in(context)
        return provider_pb2.ConfigureResponse(supportsPreview=True)  # it takes no secrets, so the engine tracks them

    def Cancel(self, request, context):
        return empty_pb2.Empty()  # an operation that has begun goes on

    def Check(self, request, context):
        token, name = _token_in(request.urn), request.urn.rpartition("::")[2]
        reply = self._call(
            context, "check", token=token, name=name, olds=_plain(request.olds), news=_plain(request.news)
        )
        return provider_pb2.CheckResponse(inputs=_struct(reply["inputs"]))

    def Diff(self, request, context):
        olds, news = _plain(request.old_inputs), _plain(request.news)
        reply = self._call(context, "diff", token=_token_in(request.urn), olds=olds, news=news)
        return provider_pb2.DiffResponse(
            changes="DIFF_SOME" if reply["changed"] else "DIFF_NONE",
            diffs=reply["changed"],
            replaces=reply["replaces"],
            deleteBeforeReplace=reply["keeps_its_name"],
        )

    def Create(self, request, context):
        verb = "preview" if request.preview else "create"
        reply = self._call(context, verb, token=_token_in(request.urn), inputs=_plain(request.properties))
        return provider_pb2.CreateResponse(id=reply["id"], properties=_struct(reply["state"]))

    def Read(self, request, context):
        reply = self._call_about(request, context, "read", state=_plain(request.properties))
        if not reply:
            return provider_pb2.ReadResponse()
        state, inputs = _struct(reply["state"]), _struct(reply["inputs"])
        return provider_pb2.ReadResponse(id=reply["id"], properties=state, inputs=inputs)

    def Update(self, request, context):
        if request.preview:
            return provider_pb2.UpdateResponse(properties=_struct(_plain(request.olds) | _plain(request.news)))
        reply = self._call_about(request, context, "update", inputs=_plain(request.news))
        return provider_pb2.UpdateResponse(properties=_struct(reply["state"]))

    def Delete(self, request, context):
        self._call_about(request, context, "delete", state=_plain(request.properties))
        return empty_pb2.Empty()

    def Invoke(self, request, context):
        reply = self._call(context, "invoke", token=request.tok, arguments=_plain(request.args))
        return provider_pb2.InvokeResponse(**{"return": _struct(reply["result"])})

    def _call_about(self, request, context, verb, **arguments):
        return self._call(context, verb, token=_token_in(request.urn), resource_id=request.id, **arguments)

    def _call(self, context, verb, **arguments):
        access_token, config = self._log_in(context)
        body = json.dumps({"config": config, "arguments": arguments}).encode()
        headers = {"Authorization": f"Bearer {access_token}", "Content-Type": "application/json"}
        reply = self._post(f"/pulumi/{verb}", body, headers)
        if "error" in reply:
            if "id" in reply:
                context.set_trailing_metadata([("grpc-status-details-bin", _half_made(reply))])
            context.abort(grpc.StatusCode.UNKNOWN, reply["error"])
        return reply

    def _log_in(self, context):
        try:
            return LOGINS[self._package](self._config, self._post)
        except LoginError as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))

    def _post(self, path, body, headers=None):
        try:
            with self._opener.open(urllib.request.Request(self._url + path, body, headers or {})) as response:
                return json.load(response)
        except urllib.error.HTTPError as refusal:
            return {"error": f"{refusal.code} {refusal.reason}\nResponse: {refusal.read().decode()}"}


def _half_made(reply):
    status = status_pb2.Status(code=grpc.StatusCode.UNKNOWN.value[0], message=reply["error"])
    status.details.add().Pack(
        provider_pb2.ErrorResourceInitFailed(
            id=reply["id"],
            properties=_struct(reply["state"]),
            inputs=_struct(reply["inputs"]),
            reasons=[reply["error"]],
        )
    )
    return status.SerializeToString()


def main(package, url, ca_file):
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    server = grpc.server(ThreadPoolExecutor(32))
    provider_pb2_grpc.add_ResourceProviderServicer_to_server(Provider(package, url, ca_file), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    os.read(0, 1)  # returns when the engine has gone
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:4])
