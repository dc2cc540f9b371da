"""What a provider does for each call of the engine. It runs in the cloud's process: provider.py is the other half."""

import secrets

from tests.standins import schema
from tests.standins.refusal import Refusal, provider_requires


class ProviderCalls:
    def __init__(self, cloud, config):
        self._cloud, self._config = cloud, config

    def answer(self, verb, arguments):
        try:
            return getattr(self, verb)(**arguments)
        except Refusal as refusal:
            return {"error": self._cloud.provider_wording(refusal)}

    def check(self, token, name, olds, news):
        kind = self._kind(token)
        news = {key: value for key, value in news.items() if not key.startswith("__")}
        problems = list(schema.problems(news, kind.sdk_arguments()))
        provider_requires(not problems, "; ".join(problems))
        if kind.name_key and kind.name_key not in news:
            news[kind.name_key] = olds.get(kind.name_key) or self._cloud.random_name(kind, name, secrets.token_hex(4))
        news = kind.with_defaults(news, self._config)
        kind.check(news)
        return {"inputs": news}

    def diff(self, token, olds, news):
        kind = self._kind(token)
        changed = sorted(key for key in olds | news if olds.get(key) != news.get(key))
        replaces = [key for key in changed if key not in kind.updatable]
        return {"changed": changed, "replaces": replaces, "keeps_its_name": kind.name_key not in changed}

    def preview(self, token, inputs):
        """An output that is left out counts as unknown. One inside an input has to be marked."""
        nested = self._kind(token).outputs_inside_inputs
        unknown = {key: {nested[key]: schema.UNKNOWN} | inputs[key] for key in nested if type(inputs.get(key)) is dict}
        return {"id": "", "state": inputs | unknown}

    def create(self, token, inputs):
        kind = self._admitted(token, "create", inputs)
        kind.validate(inputs)
        resource_id = kind.id_of(inputs)
        if self._cloud.find(resource_id) and not kind.adopts_what_exists(inputs):
            raise self._cloud.already_exists(kind, resource_id)
        try:
            kind.create(inputs)
        except Refusal as refusal:
            # What a failed create leaves behind goes into the state, as with the real providers.
            return {"error": self._cloud.provider_wording(refusal), **self._state(resource_id)}
        return self._state(resource_id) or {"error": f"{resource_id} was deleted while it was being created"}

    def read(self, token, resource_id, state):
        self._admitted(token, "get", state)
        return self._state(resource_id)

    def update(self, token, resource_id, inputs):
        self._admitted(token, "update", inputs).validate(inputs)
        resource = self._cloud.find(resource_id)
        provider_requires(resource, f"{resource_id} was not found, so it cannot be updated")
        resource.properties = inputs
        return self._state(resource_id)

    def delete(self, token, resource_id, state):
        kind = self._admitted(token, "delete", state)
        resource = self._cloud.find(resource_id)
        if resource and not self._cloud.faults.strikes("forgets"):
            kind.delete(resource, state)
        return {}

    def invoke(self, token, arguments):
        return {"result": self._cloud.invoke(token, arguments, self._config)}

    def _kind(self, token):
        provider_requires(token in self._cloud.kinds, f"The stand-in has no resource type {token}")
        return self._cloud.kinds[token]

    def _admitted(self, token, verb, properties):
        kind = self._kind(token)
        kind.admit(verb, self._config | properties)
        return kind

    def _state(self, resource_id):
        if not (resource := self._cloud.find(resource_id)):
            return {}
        return {"id": resource.id, "inputs": resource.properties, "state": resource.properties | resource.outputs}
