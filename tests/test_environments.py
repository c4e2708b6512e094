"""Tools that already exist: a real MCP server, a Gymnasium environment, and tools given as JSON schemas."""

import asyncio
import json
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from mcp import Client, StdioServerParameters
from support import attempt_of, play, say

from verl_plugins.cli.main import main
from verl_plugins.environments.gym import GymEnvironment, check_reward_range
from verl_plugins.environments.mcp import McpEnvironment
from verl_plugins.sandbox import BadInput, Domain, Outage, Ticket, Tool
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
        return await asyncio.gather(
            attempt_of(domain, TICKET, [RENEW, *mistakes]), attempt_of(domain, TICKET, [RENEW] * 2)
        )

    once, twice = asyncio.run(both())
    assert once.changed_fields() == {("loans", "L1"): {"renewals": 1}}
    assert twice.changed_fields() == {("loans", "L1"): {"renewals": 2}}
    assert [logged.ok for logged in once.log] == [True, False, False]
    assert "no such loan" in once.log[1].result["error"]
    assert ("dump" in domain.tools) == (transport == "stdio")


def test_a_server_that_dies_or_hangs_costs_one_episode_and_leaves_nothing(stdio, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(Outage, match="crash"):
        asyncio.run(attempt_of(stdio, TICKET, [("crash", {})]))
    with pytest.raises(Outage, match="hang gave no answer"):
        asyncio.run(attempt_of(stdio, TICKET, [("hang", {"file": str(tmp_path / "pid")})], timeout_s=8))
    wait_for(lambda: has_ended(int((tmp_path / "pid").read_text())))
    assert not list(tmp_path.glob("ballast-mcp-*"))


def behind_script(options, folder, first=""):
    (folder / "start.sh").write_text(f'{first}\n{shlex.join(SERVER)} "$1"\necho ended >&2\n')
    return options | {"command": ["sh", str(folder / "start.sh"), "{database}"]}


def test_what_a_server_starts_ends_with_its_episode(options, tmp_path):
    helper = f"sleep 600 >/dev/null & echo $! >{tmp_path / 'pid'}"
    assert "renew" in Domain.of(McpEnvironment(**behind_script(options, tmp_path, helper))).tools
    wait_for(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_after_a_kill_the_server_ends_and_the_next_run_removes_its_copy(options, tmp_path, monkeypatch):
    options = behind_script(options, tmp_path)
    code = f"""
import asyncio, test_environments as t
domain = t.Domain.of(t.McpEnvironment(**{options!r}))
asyncio.run(t.attempt_of(domain, t.TICKET, [("hang", {{"file": {str(tmp_path / "pid")!r}}})]))"""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent) as worker:
        pid = int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        worker.kill()
    wait_for(lambda: has_ended(pid))
    assert list(tmp_path.glob("ballast-mcp-*"))
    McpEnvironment(url="http://127.0.0.1:1")
    assert not list(tmp_path.glob("ballast-mcp-*"))


def answered(domain, *results):
    return asyncio.run(attempt_of(domain, TICKET, [("answer", {"result": result}) for result in results])).log


def test_the_model_is_shown_all_of_a_result_once(http):
    def text(*texts):
        return [{"type": "text", "text": text} for text in texts]

    embedded = {"type": "resource", "resource": {"uri": "file:///terms", "text": "Two renewals."}}
    link = {"type": "resource_link", "uri": "file:///L1.pdf", "name": "slip", "description": "To print."}
    shown = {
        "[resource file:///terms]\nTwo renewals.": {"content": [embedded]},
        "[slip](file:///L1.pdf) To print.": {"content": [link]},
        'Found it.\n{"by": "Zoë"}': {"content": text("Found it."), "structuredContent": {"by": "Zoë"}},
        '{ "due":3 }': {"content": text('{ "due":3 }'), "structuredContent": {"due": 3}},
        "5": {"content": text("5"), "structuredContent": {"result": "5"}},
        "1\n2": {"content": text("1", "2"), "structuredContent": {"result": [1, 2]}},
        '{"result": []}': {"content": [], "structuredContent": {"result": []}},
    }
    assert [logged.result for logged in answered(http, *shown.values())] == list(shown)


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_json_rpc_error_from_a_tool_is_shown_to_the_model(request, transport):
    errors = [{"code": code, "message": "no such book"} for code in (-32603, -32602, -32000, 0)]
    log = answered(request.getfixturevalue(transport), *errors)
    assert [(logged.ok, logged.result) for logged in log] == [(False, {"error": "no such book"})] * 4


def test_an_http_failure_is_an_outage_though_the_sdk_gives_it_a_tools_code(url):
    class Gateway(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if b"tools/call" in body:
                return self.send_error(503)
            reply = httpx.post(url, content=body, headers=dict(self.headers), trust_env=False)
            self.send_response(reply.status_code)
            for name in {"content-type", "mcp-session-id"} & set(reply.headers):
                self.send_header(name, reply.headers[name])
            self.end_headers()
            self.wfile.write(reply.content)

    with HTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        domain = Domain.of(McpEnvironment(url=f"http://127.0.0.1:{gateway.server_port}/mcp"))
        with pytest.raises(Outage, match="tool renew raised MCPError"):
            asyncio.run(attempt_of(domain, TICKET, [RENEW]))
        gateway.shutdown()


@pytest.mark.parametrize(("transport", "lost"), [("stdio", "L2"), ("http", "L1")])
def test_a_dropped_table_has_lost_its_records(request, transport, lost):
    calls = [("sql", {"statements": "DROP TABLE loans"})]
    attempt = asyncio.run(attempt_of(request.getfixturevalue(transport), TICKET, calls))
    assert ("loans", lost) in attempt.log[0].wrote and "loans" not in attempt.after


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
    assert asyncio.run(attempt_of(domain, TICKET, [("listed", {})])).log[0].result == 7


def test_the_audit_works_on_a_server_and_a_solution_says_what_may_change(url, tmp_path, capsys):
    solution = [{"name": "renew", "arguments": {"loan": "L1"}}]
    row = {"id": "t", "prompt": "Renew L1.", "solution": solution}
    row["records"] = {"loans": {key: {"renewals": 0} for key in ("L1", "L2")}}
    tickets = tmp_path / "t.jsonl"
    tickets.write_text(json.dumps(row))
    section = (
        f"_target_: verl_plugins.environments.mcp.McpEnvironment, url: '{url}', reset_tool: reset, snapshot_tool: dump"
    )
    recipe = ["--recipe", "agent", f"++ballast.domain.environment={{{section}}}", "--tickets", str(tickets), "--json"]
    assert main(["audit", *recipe, "ballast.domain.disabled_tools=[hang,crash,sql,answer]"]) == 0
    assert json.loads(capsys.readouterr().out)["policies"]["reference"]["success"] == 1
    plays = [solution, solution * 2, [*solution, {"name": "renew", "arguments": {"loan": "L2"}}], []]
    (tmp_path / "e.jsonl").write_text("\n".join(json.dumps({"task_id": "t", "calls": calls}) for calls in plays))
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


def test_an_environment_in_a_config_must_bring_its_tools(tmp_path, capsys):
    (tmp_path / "bare.py").write_text("class Bare:\n    set_up = snapshot = tear_down = dict\n")
    section = f"++ballast.domain.environment={{_target_: '{tmp_path / 'bare.py'}:Bare'}}"
    assert main(["check", "none.csv", "--recipe", "agent", section]) == 2
    assert "ballast.domain.environment: Bare has no tools" in capsys.readouterr().err


def test_a_gymnasium_environment_pays_its_own_reward_and_ends_the_episode():
    domain = Domain.of(GymEnvironment(["CliffWalking-v1"], ["up", "right", "down", "left"]))
    ticket = domain.make_ticket("train-0-0", "train", 0, 0)
    attempt = asyncio.run(attempt_of(domain, ticket, [(name, {}) for name in ["up", *["right"] * 11, "down", "up"]]))
    assert (ticket.prompt, attempt.log[0].result, attempt.log[-1].ok) == ("36", "24", False)
    assert EnvironmentVerifier(low=-26, high=0).verify(attempt).reward == 0.5


class Till:
    """Pays the number that it is told."""

    def __init__(self, level):
        pass

    def reset(self, seed):
        return "Name a sum.", {}

    def step(self, action):
        if action == "unplug":
            raise ConnectionError("the till is down")
        return "paid", float(action), False, False, {}


def till_verdict(*actions, **bounds):
    domain = Domain.of(GymEnvironment(["till"], make=Till))
    calls = [("act", {"action": str(action)}) for action in actions]
    attempt = asyncio.run(attempt_of(domain, domain.make_ticket("t", "train", 0, 0), calls))
    return EnvironmentVerifier(**bounds).verify(attempt)


def test_a_games_totals_keep_their_order_or_ask_for_a_range():
    assert [till_verdict(total, high=500).reward for total in (8, 500, 600)] == [0.016, 1, 1]
    assert [till_verdict(total, low=-100, high=0).reward for total in (-1, -100)] == [0.99, 0]
    assert till_verdict(*[0.05] * 20).reward == 1
    for total in (8, 500, -1, -100):
        verdict = till_verdict(total)
        assert verdict.reward is None and f"paid {total} " in verdict.error and "verifier.high" in verdict.error


@pytest.mark.parametrize(
    ("level", "bounds", "is_refused"),
    [
        ("CartPole-v1", {}, True),
        ("CliffWalking-v1", {"high": 10}, True),
        ("CartPole-v1", {"high": 500}, False),
        ("FrozenLake-v1", {}, False),
    ],
)
def test_random_play_finds_a_range_that_does_not_fit(level, bounds, is_refused):
    domain = Domain.of(GymEnvironment([level], ["one", "other"], blocks=False))
    section = {"_target_": "verl_plugins.verifiers.environment.EnvironmentVerifier", **bounds}
    with pytest.raises(BadInput, match=r"set verifier\.low") if is_refused else nullcontext():
        check_reward_range(domain, section, steps=10)


def test_an_action_that_raises_is_the_policys_mistake():
    assert till_verdict("banana").reward == till_verdict("banana", low=-100, high=0).reward == 0
    assert till_verdict("banana", 1).reward == 1
    with pytest.raises(Outage, match="the till is down"):
        till_verdict("unplug")


def test_babyais_bot_earns_its_reward_through_the_adapter():
    from verl_plugins.recipes.babyai import DOMAIN

    tickets = [DOMAIN.make_ticket("t", "train", 0, index) for index in range(10)]
    rewards = []
    for ticket in tickets:
        calls = [(call.name, {}) for call in DOMAIN.demonstrate(ticket, "natural", None)]
        attempt = asyncio.run(attempt_of(DOMAIN, ticket, calls))
        rewards.append(EnvironmentVerifier().verify(attempt).reward)
    assert sum(reward > 0.1 for reward in rewards) >= 8
    assert len({ticket.kind for ticket in tickets}) == 5
    assert tickets[0] != DOMAIN.make_ticket("t", "test", 0, 0)


def test_reasoning_gym_scores_its_own_answers_and_no_question_is_in_two_splits():
    from verl_plugins.recipes.reasoning import DOMAIN, OwnScore

    def score(ticket, text):
        sandbox = play(ticket, [say(text)], DOMAIN)
        return OwnScore().verify(sandbox.attempt(transcript=[{"role": "assistant", "content": text}]))

    train = [DOMAIN.make_ticket("t", "train", 0, index) for index in range(120)]
    test = [DOMAIN.make_ticket("t", "test", 0, index) for index in range(120)]
    assert not {ticket.prompt for ticket in train} & {ticket.prompt for ticket in test}
    for ticket in train[:6]:
        assert score(ticket, ticket.answer) == 1
        assert score(ticket, "?") == pytest.approx(0, abs=0.1)


def test_the_careless_demonstrator_mistypes_some_answers_and_keeps_their_length():
    from verl_plugins.recipes.reasoning import DOMAIN

    rng = random.Random(0)
    tickets = [DOMAIN.make_ticket("t", "train", 0, index) for index in range(120)]
    assert all(DOMAIN.demonstrate(ticket, "plain", None) == ticket.solution for ticket in tickets)
    typed = [(DOMAIN.demonstrate(ticket, "plain", rng)[0].arguments["text"], ticket.answer) for ticket in tickets]
    assert all(len(text) == len(answer) for text, answer in typed)
    assert 40 < sum(text == answer for text, answer in typed) < 90
