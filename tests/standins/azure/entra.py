"""Entra's discovery document and token endpoint, for one service principal with a secret."""

import secrets

import flask
import jwt

from tests.standins.azure.subscription import CALLER, CLIENT, SECRET, TENANT

_ARM = ("https://management.azure.com", "https://management.core.windows.net")


def _refusal(status, error, description):
    return {"error": error, "error_description": description}, status


def _unknown_tenant(tenant):
    return _refusal(400, "invalid_tenant", f"AADSTS90002: Tenant '{tenant}' not found.")


def add_routes(app, cloud):
    @app.get("/<tenant>/v2.0/.well-known/openid-configuration")
    def discover(tenant):
        if tenant != TENANT:
            return _unknown_tenant(tenant)
        base = f"{cloud.url}/{tenant}"
        return {
            "issuer": f"{base}/v2.0",
            "authorization_endpoint": f"{base}/oauth2/v2.0/authorize",
            "token_endpoint": f"{base}/oauth2/v2.0/token",
        }

    @app.post("/<tenant>/oauth2/v2.0/token")
    def grant_token(tenant):
        form = flask.request.form
        audience = form.get("scope", "").removesuffix("/.default").rstrip("/")
        if tenant != TENANT:
            return _unknown_tenant(tenant)
        if form.get("client_id") != CLIENT:
            return _refusal(400, "unauthorized_client", "AADSTS700016: Application was not found in the directory.")
        if form.get("client_secret") != SECRET:
            return _refusal(401, "invalid_client", "AADSTS7000215: Invalid client secret provided.")
        if audience not in (*_ARM, cloud.url) or not form["scope"].endswith("/.default"):
            return _refusal(400, "invalid_resource", f"AADSTS500011: The resource principal {audience} was not found.")
        claims = {"aud": audience, "tid": TENANT, "appid": CLIENT, "oid": CALLER}
        token = cloud.issue_token(jwt.encode(claims, secrets.token_bytes(32), "HS256"))
        return {"token_type": "Bearer", "expires_in": cloud.token_seconds, "access_token": token}
