"""Where a request says whose it is. Names are in lower case."""

KEY_HEADERS = (
    "authorization",
    "api-key",
    "x-api-key",
    "x-goog-api-key",
    "x-shopify-access-token",
    "private-token",
    "openai-organization",
    "openai-project",
)
KEY_PARAMETERS = ("api_key", "apikey", "access_token")  # in the query
