"""The pytest entry point. Nothing heavy is imported, and nothing changes, in a run that has no claims."""

from collections.abc import Generator

import pytest

from mechtest.core.fresh import confirming
from mechtest.plugin.settings import add_options, refuse_misspelt_flags, refuse_paths_taken_for_tests


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    refuse_misspelt_flags(args)
    refuse_paths_taken_for_tests(early_config)
    # A conftest may already split its prompts.
    confirming.append(bool(early_config.known_args_namespace.mech_confirm or early_config.getini("mech_confirm")))
    early_config.add_cleanup(confirming.pop)  # type: ignore[arg-type]


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Sealing runs nothing, so it needs no workers."""
    if (config.getoption("mech_register") or config.getini("mech_register")) and hasattr(config.option, "dist"):
        config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "mechtest: a claim about a model, as made by `mechtest.claim`")
    config.addinivalue_line("markers", "mech_alternative: a claim under one of its alternative settings")
    config.addinivalue_line("markers", "mech_in_scope: a claim on a model that its paper studied")
    config.addinivalue_line("markers", "mech_sealed: a claim that has been registered")
    from mechtest.fixtures import tasks
    from mechtest.plugin import (
        finishing,
        gating,
        isolation,
        matrix,
        outcomes,
        registration,
        reruns,
        slot,
        spanning,
        witnessing,
    )
    from mechtest.plugin.ledger import LEDGER, Ledger
    from mechtest.plugin.tally import Tally

    # A later plugin's wrappers lie outside an earlier one's, and a shared fixture's recording begins in `isolation`.
    features = matrix, reruns, slot, witnessing, registration, gating, isolation, spanning, outcomes, finishing, tasks
    for feature in features:
        config.pluginmanager.register(feature)
    config.stash[LEDGER] = ledger = Ledger(config)
    confirming.append(ledger.settings.confirm)
    config.add_cleanup(confirming.pop)  # type: ignore[arg-type]
    config.pluginmanager.register(ledger, "mechtest-ledger")
    if not ledger.is_worker:
        config.pluginmanager.register(Tally(ledger), "mechtest-tally")
    if config.getoption("dist", "no") != "no" or ledger.is_worker:
        from mechtest.plugin import workers

        config.pluginmanager.register(workers)
