"""The starts of the names that registries' secrets get."""

REGISTRY_TOKEN = "SANDBOX_REGISTRY_TOKEN_"
# USER:PASSWORD. Its placeholder has a colon too, so a tool can join the halves. The password alone would be
# redacted from downloads, which a weak one would damage.
REGISTRY_LOGIN = "SANDBOX_REGISTRY_LOGIN_"
