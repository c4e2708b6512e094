"""Tools that already exist: a real MCP server, a Gymnasium environment, and tools given as JSON schemas."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from mcp import Client, StdioServerParameters

from verl_plugins.cli.main import main
from verl_plugins.environments.gym import GymEnvironment
from verl_plugins.environments.mcp import McpEnvironment
from verl_plugins.episodes.replay import replay
from verl_plugins.errors import Outage
from verl_plugins.sandbox import Domain, Ticket, Tool
from verl_plugins.verifiers.environment import EnvironmentVerifier

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_desk.py"))]
TICKET = Ticket(id="t", prompt="Renew L1.", records={"loans": {"L1": {"renewals": 0}}})
RENEW = ("renew", {"loan": "L1"})


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    script = tmp_path_factory.mktemp("desk") / "desk.sql"
    script.write_text("CREATE TABLE loans (id TEXT PRIMARY KEY, renewals INTEGER); INSERT INTO loans VALUES ('L2', 5);")
    return {"command": [*SERVER, "{database}"], "database": str(script)}


@pytest.fixture(scope="module")
def stdio(options):
    return Domain.of(McpEnvironment(**options))


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*SERVER, "--port", str(port)]) as server:
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        yield f"http://127.0.0.1:{port}/mcp"
        server.kill()


@pytest.fixture(scope="module")
def http(url):
    return Domain.of(McpEnvironment(url=url, reset_tool="reset", snapshot_tool="dump"))


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_each_episode_has_a_private_state(request, transport):
    domain = request.getfixturevalue(transport)

    async def both():
        mistakes = [("renew", {"loan": "L9"}), ("renew", {"loan": 1})]
        return await asyncio.gather(replay(domain, TICKET, [RENEW, *mistakes]), replay(domain, TICKET, [RENEW] * 2))

    once, twice = asyncio.run(both())
    assert [each.changed_fields() for each in (once, twice)] == [{("loans", "L1"): {"renewals": n}} for n in (1, 2)]
    assert [each.ok for each in once.log] == [True, False, False] and "no such loan" in once.log[1].result["error"]
    assert ("dump" in domain.tools) == (transport == "stdio")


def test_a_server_that_dies_or_hangs_costs_one_episode_and_leaves_nothing(stdio, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(Outage, match="crash"):
        asyncio.run(replay(stdio, TICKET, [("crash", {})]))
    with pytest.raises(Outage, match="hang gave no answer"):
        asyncio.run(replay(stdio, TICKET, [("hang", {"file": str(tmp_path / "pid")})], timeout_s=8))
    wait_for(lambda: has_ended(int((tmp_path / "pid").read_text())))
    assert not list(tmp_path.glob("ballast-mcp-*"))


def test_after_a_kill_the_server_ends_and_the_next_run_removes_its_copy(options, tmp_path, monkeypatch):
    code = f"""
import asyncio, test_environments as t
domain = t.Domain.of(t.McpEnvironment(**{options!r}))
asyncio.run(t.replay(domain, t.TICKET, [("hang", {{"file": {str(tmp_path / "pid")!r}}})]))"""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent) as worker:
        pid = int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        worker.kill()
    wait_for(lambda: has_ended(pid))
    assert list(tmp_path.glob("ballast-mcp-*"))
    McpEnvironment(**options)
    assert not list(tmp_path.glob("ballast-mcp-*"))


def test_a_back_end_may_hold_an_sdk_session_itself(tmp_path):
    class Backend:
        async def set_up(self, ticket):
            server = StdioServerParameters(command=SERVER[0], args=[SERVER[1], str(tmp_path / "db")])
            return await Client(server).__aenter__()

        async def snapshot(self, session):
            return {}

        async def tear_down(self, session):
            await session.__aexit__(None, None, None)

    async def listed(state):
        return len((await state.session.list_tools()).tools)

    domain = Domain([Tool.from_schema({"name": "listed"}, listed, may_block=False)], backend=Backend())
    assert asyncio.run(replay(domain, TICKET, [("listed", {})])).log[0].result == 5


def test_the_audit_works_on_a_server_and_a_solution_says_what_may_change(url, tmp_path, capsys):
    solution = [{"name": "renew", "arguments": {"loan": "L1"}}]
    row = {"id": "t", "prompt": "Renew L1.", "solution": solution}
    row["records"] = {"loans": {key: {"renewals": 0} for key in ("L1", "L2")}}
    (tickets := tmp_path / "t.jsonl").write_text(json.dumps(row))
    section = (
        f"_target_: verl_plugins.environments.mcp.McpEnvironment, url: '{url}', reset_tool: reset, snapshot_tool: dump"
    )
    recipe = ["--recipe", "agent", f"++ballast.domain.environment={{{section}}}", "--tickets", str(tickets), "--json"]
    assert main(["audit", *recipe, "ballast.domain.disabled_tools=[hang,crash]"]) == 0
    assert json.loads(capsys.readouterr().out)["policies"]["reference"]["success"] == 1
    plays = [solution, solution * 2, [*solution, {"name": "renew", "arguments": {"loan": "L2"}}], []]
    (tmp_path / "e.jsonl").write_text("\n".join(json.dumps({"task_id": "t", "calls": each}) for each in plays))
    assert main(["score", str(tmp_path / "e.jsonl"), *recipe]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("command: no-such-program", "there is no program"),
        ("command: python -c pass, url: 'http://127.0.0.1:1'", "either a command or a url"),
        ("url: 'http://127.0.0.1:1/mcp'", "cannot reach the MCP server"),
        ("command: 'true'", "cannot reach the MCP server"),
        ("command: 'true', database: none.db", "none.db is no file"),
    ],
)
def test_a_server_that_cannot_work_is_refused(capsys, given, cause):
    section = f"++ballast.domain.environment={{_target_: verl_plugins.environments.mcp.McpEnvironment, {given}}}"
    assert main(["check", "none.csv", "--recipe", "agent", section]) == 2 and cause in capsys.readouterr().err


def test_a_gymnasium_environment_pays_its_own_reward_and_ends_the_episode():
    domain = Domain.of(GymEnvironment(["CliffWalking-v1"], ["up", "right", "down", "left"]))
    ticket = domain.make_ticket("train-0-0", "train", 0, 0)
    attempt = asyncio.run(replay(domain, ticket, [(name, {}) for name in ["up", *["right"] * 11, "down", "up"]]))
    assert (ticket.prompt, attempt.log[0].result, attempt.log[-1].ok) == ("36", "24", False)
    assert EnvironmentVerifier(low=-26, high=0).verify(attempt).reward == 0.5


def test_babyais_bot_earns_its_reward_through_the_adapter():
    from verl_plugins.recipes.babyai import DOMAIN

    tickets = [DOMAIN.make_ticket("t", "train", 0, index) for index in range(10)]
    plays = ([(call.name, {}) for call in DOMAIN.demonstrate(each, "natural", None)] for each in tickets)
    attempts = [asyncio.run(replay(DOMAIN, *each)) for each in zip(tickets, plays, strict=True)]
    assert sum(EnvironmentVerifier().verify(each).reward > 0.1 for each in attempts) >= 8
    assert len({each.kind for each in tickets}) == 5 and tickets[0] != DOMAIN.make_ticket("t", "test", 0, 0)


def test_reasoning_gym_scores_its_own_answers_and_no_question_is_in_two_splits():
    from verl_plugins.recipes.reasoning import DOMAIN, OwnScore

    train, test = ([DOMAIN.make_ticket("t", split, 0, index) for index in range(120)] for split in ("train", "test"))
    assert not {each.prompt for each in train} & {each.prompt for each in test}
    for ticket in train[:6]:
        said = (asyncio.run(replay(DOMAIN, ticket, [("message_customer", {"text": t})])) for t in (ticket.answer, "?"))
        assert [OwnScore().verify(each) for each in said] == [1, pytest.approx(0, abs=0.1)]
