"""Builds the objects that a config names."""

from collections.abc import Mapping

from .errors import BadInput
from .sandbox import Domain
from .settings import ScoringSettings, Settings
from .verifiers import GuardedVerifier
from .verifiers.building import guarded, load_object


def load_domain(settings: Settings, live: bool = False) -> Domain:
    """The target is a Domain, or a function from the settings to one. Replayed calls need no `live` customer."""
    section = settings.domain
    if section.target is None:
        raise BadInput("ballast.domain.target is not set: name your Domain, as in tools.py:DOMAIN")
    try:
        found = load_object(section.target)
    except ValueError as error:
        raise BadInput(f"ballast.domain.target: {error}") from error
    domain = found(settings) if callable(found) else found
    if not isinstance(domain, Domain):
        raise BadInput(f"ballast.domain.target: {section.target} is not a Domain")
    domain = domain.configured(section.wording, section.disabled_tools)
    if live and settings.customer.url:
        from .sandbox.simulated import simulated_customers

        domain.make_customer = simulated_customers(settings.customer)
    elif live and domain.needs_simulated_customer:
        raise BadInput("this domain's customers need a model: set ballast.customer.url and ballast.customer.model")
    return domain


def load_verifier(section: Mapping[str, object], settings: ScoringSettings) -> GuardedVerifier:
    try:
        return guarded(section, settings.timeout_s, settings.processes)
    except ValueError as error:
        raise BadInput(f"verifier: {error}") from error
