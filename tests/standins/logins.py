"""Where the real providers find credentials: their config, then the environment. Each gives a token and settings."""

import json
import os
import time
from pathlib import Path
from urllib.parse import quote, urlencode


class LoginError(Exception):
    pass


def _setting(config, key, *variables):
    return next(filter(None, [config.get(key), *map(os.environ.get, variables)]), None)


def _google(config, post):
    import jwt

    projects = ("GOOGLE_PROJECT", "GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")
    settings = {"project": _setting(config, "project", *projects)}
    if token := _setting(config, "accessToken", "GOOGLE_OAUTH_ACCESS_TOKEN"):
        return token, settings
    source = _setting(config, "credentials", "GOOGLE_CREDENTIALS")
    path = source or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")  # this one is never JSON text
    if not path:
        raise LoginError(
            "Attempted to load application default credentials since neither `credentials` nor `access_token` was set "
            "in the provider block.  No credentials loaded. To use your gcloud credentials, run 'gcloud auth "
            "application-default login'.  Original error: google: could not find default credentials."
        )
    try:
        key = json.loads(source if source and source.lstrip().startswith("{") else Path(path).read_text())
        claims = {"iss": key["client_email"], "aud": key["token_uri"], "exp": int(time.time()) + 3600}
        scope = "https://www.googleapis.com/auth/cloud-platform"
        assertion = jwt.encode(claims | {"scope": scope}, key["private_key"], "RS256")
    except (OSError, ValueError, KeyError, jwt.PyJWTError) as error:
        raise LoginError(f"unable to parse credentials: {type(error).__name__}") from error
    form = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}
    reply = post("/token", urlencode(form).encode())
    if "error" in reply:
        raise LoginError(f"oauth2: cannot fetch token: {reply['error']}")
    return reply["access_token"], settings


def _azure(config, post):
    client, secret = (
        _setting(config, "clientId", "ARM_CLIENT_ID"),
        _setting(config, "clientSecret", "ARM_CLIENT_SECRET"),
    )
    tenant = _setting(config, "tenantId", "ARM_TENANT_ID")
    if _setting(config, "useDefaultAzureCredential", "ARM_USE_DEFAULT_AZURE_CREDENTIAL") == "true":
        client, secret, tenant = (
            os.environ.get(f"AZURE_{name}") for name in ("CLIENT_ID", "CLIENT_SECRET", "TENANT_ID")
        )
    subscription = _setting(config, "subscriptionId", "ARM_SUBSCRIPTION_ID")
    if not (client and secret and tenant):
        raise LoginError("AzureCLICredential: Azure CLI not found on path")
    if not subscription:
        raise LoginError("A Subscription ID must be configured when authenticating as a Service Principal.")
    form = {"grant_type": "client_credentials", "client_id": client, "client_secret": secret}
    form["scope"] = "https://management.azure.com/.default"
    reply = post(f"/{quote(tenant)}/oauth2/v2.0/token", urlencode(form).encode())
    if "error" in reply:
        raise LoginError(f"ClientSecretCredential authentication failed. {reply['error']}")
    return reply["access_token"], {
        "subscription": subscription,
        "location": _setting(config, "location", "ARM_LOCATION"),
    }


LOGINS = {"gcp": _google, "azure-native": _azure}
