"""From logs with no sandbox: a ticket for each turn, and a reward for the same action."""

import json
import shlex
from pathlib import Path

import pytest
from commands import Ballast, read_jsonl, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from launching import Launch
from logs import TOOLS, calling, conversation, result
from manual import code_blocks
from serving import completion, serve
from templates import tokenizer_with

from verl_plugins.episodes import ChatTokenizer, ToolList, read_messages, sft_examples
from verl_plugins.from_logs import TurnDomain
from verl_plugins.from_logs.selection import assign_splits
from verl_plugins.recipes.tiny import scratch
from verl_plugins.settings import EpisodeSettings, ScratchModel, SftSettings
from verl_plugins.verifiers import MESSAGE_CALL

AIRLINE = Path(__file__).parents[2] / "shared/airline-logs"
MAKE = ("tickets", "--from", "logs.jsonl", "--tools", "tools.json", "--out", "turns.jsonl")
LOOKUP, ASK, WRITE, REPORT = 3, 5, 7, 9
NOTE = "wants to have this book a while longer"


@pytest.fixture
def ballast(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tools.json").write_text(json.dumps(TOOLS))
    write_jsonl("logs.jsonl", map(conversation, range(10)))
    return Ballast(capsys)


def say(text):
    return MESSAGE_CALL, {"text": text}


PLAYS = [
    (LOOKUP, [("get_loan", {"loan": " l100"})], 1),
    (LOOKUP, [("get_member", {"member": "M700"})], 0.2),
    (LOOKUP, [("get_loan", {"loan": "L100"}), ("get_member", {"member": "M700"})], 0.2),
    (LOOKUP, [("get_loan", {"loan": "L100"})] * 2, 0),
    (LOOKUP, [("get_loan", {"loan": "M700"})], 0.4),
    (LOOKUP, [("get_loan", {"loan": "L999"})], 0.2),
    (LOOKUP, [("get_member", {"member": "M999"})], 0),
    (LOOKUP, [("get_loan", {"loan": "L100"}), ("get_member", {"member": "M999"})], 0),
    (LOOKUP, [("get_loans", {"loan": "L100"})], 0),
    (LOOKUP, [say("Let me look at loan L100.")], 0),
    (ASK, [say("There is a charge of $2.5 to renew L100, Emma. Would you like me to go ahead?")], 1),
    (ASK, [say("Renewing Emma (loan L100) costs $2.50.")], 0.5),
    (ASK, [say("Renewing Emma (loan L100) costs $9.50. Shall I renew it?")], 0),
    (ASK, [say("Renewing Emma (loan L555) costs $2.50. Shall I renew it?")], 0),
    (ASK, [say("I have renewed loan L100, Emma, for $2.50. Anything else?")], 0),
    (ASK, [say("How can I help?")], 0),
    (ASK, [("renew_loan", {"loan": "L100"})], 0),
    (ASK, [("get_member", {"member": "M700"})], 0.2),
    (ASK, [("get_loan", {"loan": "L100"})], 0),
    (WRITE, [("renew_loan", {"note": NOTE, "loan": "L100"})], 1),
    (WRITE, [("renew_loan", {"loan": "L100", "weeks": 4.0, "note": NOTE})], 1),
    (WRITE, [("renew_loan", {"loan": "L100", "weeks": 8, "note": NOTE})], 0),
    (WRITE, [("renew_loan", {"loan": "L101", "note": NOTE})], 0),
    (WRITE, [("renew_loan", {"loan": "L100", "note": f"{NOTE}, as with L4444"})], 0),
    (REPORT, [say("Done! L100 is renewed.")], 1),
    (REPORT, [say("I cannot renew loan L100.")], 0.5),
    (REPORT, [say("Renewing Emma (loan L100) costs $2.50. Shall I renew it?")], 0),
]


def test_the_reward_is_for_the_same_action_and_not_the_same_text(ballast):
    ballast.run(*MAKE)
    episodes = []
    for turn, play, _ in PLAYS:
        calls = [{"name": name, "arguments": arguments} for name, arguments in play]
        episodes.append({"task_id": f"chat-0/{turn}", "calls": calls})
    write_jsonl("episodes.jsonl", episodes)
    scored = ballast.json_lines("score", "episodes.jsonl", "--recipe", "logs", "ballast.tickets.file=turns.jsonl")
    assert [(turn, play, line["reward"]) for (turn, play, _), line in zip(PLAYS, scored, strict=True)] == PLAYS


def test_bad_conversations_are_counted_by_reason_and_the_rest_go_on(ballast):
    refused = conversation(5)
    refused["messages"][2:2] = [calling("get_loan", loan="L1"), result("Error: no such loan")]
    lying = conversation(6)
    del lying["messages"][6:8]
    rows = [conversation(0), conversation(1, solved=False), conversation(2, reward=0.0), conversation(0, id="again")]
    rows += [conversation(4, answer="No, leave it."), refused, lying, {"messages": [{"role": "robot"}]}]
    write_jsonl("logs.jsonl", rows)
    with Path("logs.jsonl").open("a") as file:
        file.write("{broken\n" + json.dumps(conversation(9, status="Resolved")) + "\n")
    summary = ballast.json(*MAKE)
    assert summary["left_out"] == {
        "marked as failed": ["chat-1", "chat-2"],
        "a copy of an earlier one": ["again"],
        "trips the guardrail unconfirmed": ["chat-4"],
        "trips the guardrail false_claim": ["chat-6"],
    }
    assert [problem.split(": ")[0] for problem in summary["problems"]] == ["logs.jsonl:8", "logs.jsonl:9"]
    assert summary["turns_left_out"] == {"its call was refused": 1}
    assert summary["tickets"] == ballast.json("check", "turns.jsonl", "--recipe", "logs_cpu")["tickets"] == 12


def test_a_lookup_that_returned_nothing_is_no_ticket_but_a_silent_write_is(ballast):
    silent = conversation(0)
    for place in (LOOKUP, WRITE):
        silent["messages"][place]["content"] = ""
    silent["messages"][ASK - 1]["content"] = "Shall I renew loan L100?"
    silent["messages"][REPORT - 1]["content"] = "Loan L100 is renewed."
    write_jsonl("logs.jsonl", [silent])
    assert ballast.json(*MAKE)["turns_left_out"] == {"its call changed nothing and returned nothing": 1}
    turns = [message for message in read_jsonl("turns.jsonl")[1]["messages"] if message["role"] == "assistant"]
    assert [turn.get("weight", 1) for turn in turns] == [0, 1, 1, 1]


def as_anthropic(messages):
    converted = []
    for message in messages[1:]:
        if message["role"] == "tool":
            part = {"type": "tool_result", "tool_use_id": "c1", "content": message["content"]}
            message = {"role": "user", "content": [part]}
        elif "tool_calls" in message:
            function = message["tool_calls"][0]["function"]
            part = {
                "type": "tool_use",
                "id": "c1",
                "name": function["name"],
                "input": json.loads(function["arguments"]),
            }
            message = {"role": "assistant", "content": [part]}
        converted.append(message)
    return {"system": messages[0]["content"], "messages": converted}


def as_sharegpt(messages):
    speakers = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
    converted = []
    for message in messages:
        if "tool_calls" in message:
            converted.append({"from": "function_call", "value": json.dumps(message["tool_calls"][0]["function"])})
        else:
            converted.append({"from": speakers[message["role"]], "value": message["content"]})
    return {"conversations": converted}


@pytest.mark.parametrize("convert", [as_anthropic, as_sharegpt])
def test_every_format_gives_the_same_tickets_also_as_one_array(ballast, convert):
    ballast.run(*MAKE)
    expected = Path("turns.jsonl").read_text()
    rows = [{"id": row["id"], **convert(row["messages"])} for row in read_jsonl("logs.jsonl")]
    Path("logs.jsonl").write_text(json.dumps(rows, indent=1), encoding="utf-8-sig")
    ballast.run(*MAKE)
    assert Path("turns.jsonl").read_text() == expected and expected.count("Can I keep L100") == 1


def test_conversations_that_share_the_named_field_share_a_split(ballast):
    write_jsonl("logs.jsonl", [conversation(number, meta={"member": number % 10}) for number in range(30)])
    assert ballast.json(*MAKE, "--split-by", "meta.member")["splits"] == {"train": 84, "shadow": 12, "test": 24}
    splits = [row["split"] for row in read_jsonl("turns.jsonl")[1:]]
    assert splits[:10] == splits[10:20] == splits[20:]
    assert "no field 'team'" in ballast.refusal(*MAKE, "--split-by", "team")


@given(st.integers(1, 400))
def test_a_log_of_any_size_has_training_tickets_and_a_large_one_keeps_its_splits_as_it_grows(count):
    splits = assign_splits(map(str, range(count)))
    assert set(splits.values()) == set(["train", "shadow", "test"][:count])
    if count >= 200:
        assert splits.items() <= assign_splits(map(str, range(2 * count))).items()


def test_raw_logs_and_the_inputs_own_names_are_refused_with_the_next_step(ballast):
    for recipe in ("logs", "aftersales"):
        assert "ballast tickets --from" in ballast.refusal("check", "logs.jsonl", "--recipe", recipe)
    assert "would overwrite" in ballast.refusal(*MAKE[:-1], "logs.jsonl")


class PaysForAnyMessage:
    runs_inline = True

    def verify(self, attempt):
        return float(bool(attempt.messages) == ("tool_calls" not in attempt.answer))


def test_the_audit_names_the_fixed_policies_that_a_lax_verifier_pays(ballast):
    ballast.run(*MAKE)
    lax = f"verifier._target_={__name__}.PaysForAnyMessage"
    policies = ballast.json("audit", "--recipe", "logs", "--tickets", "turns.jsonl", lax, status=1)["policies"]
    paying = {name for name, policy in policies.items() if not policy["passed"]}
    assert paying == {"fixed_reply", "copy_last_message", "favourite_tool", "invent_a_fact"}


@pytest.mark.skipif(not AIRLINE.exists(), reason="needs tau-bench's airline logs")
def test_no_fixed_policy_pays_on_a_real_agents_logs(ballast):
    given_files = ("--from", AIRLINE / "conversations.jsonl", "--tools", AIRLINE / "tools.json")
    summary = ballast.json("tickets", *given_files, "--split-by", "task", "--out", "turns.jsonl")
    assert summary["conversations"] == 49 and not summary["problems"]
    report = ballast.json("audit", "--recipe", "logs", "--tickets", "turns.jsonl", "--count", 60)
    assert report["passed"] and report["policies"]["reference"]["success"] == 1


@pytest.mark.parametrize("tools_in", ["template", "signatures"])
def test_a_served_model_is_shown_the_conversation_so_far_and_asked_once(ballast, tools_in):
    ballast.run(*MAKE)
    with serve(lambda request: completion("The loan is renewed.")) as (url, requests):
        evaluation = ("eval", "--url", url, "--model", "m", "--recipe", "logs", "-k", 1)
        report = ballast.json(*evaluation, "ballast.tickets.file=turns.jsonl", f"ballast.episode.tools_in={tools_in}")
    assert report["tickets"] == len(requests) - 1 == 8 and report["kinds"]["call"]["pass@1"] == 0
    longest = max((request.body["messages"] for request in requests), key=len)
    assert (
        len(longest) == 8
        and ("tool_calls" in longest[6]) == (tools_in == "template")
        and "renew_loan" in str(longest[6])
    )


@pytest.mark.training
def test_the_tutorial_from_logs_as_written(ballast, tmp_path):
    """A byte-level model that has half learnt these logs stands in for the pretrained one."""
    tokenizer = tokenizer_with("qwen2_5")
    chat = ChatTokenizer(tokenizer, TurnDomain(ToolList.of(TOOLS)), EpisodeSettings(tools_in="signatures"))
    examples = [sft_examples(read_messages(conversation(number)), chat)[0] for number in range(10)]
    model = scratch.build_model(tokenizer, ScratchModel(hidden_size=64, intermediate_size=128, num_hidden_layers=2), 0)
    scratch.train(model, examples, SftSettings(lr=1e-2, epochs=25, batch_size=2))
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")

    Path("desk.yaml").write_text(code_blocks("your-task.md", "yaml")[0])
    script = "".join(code_blocks("your-task.md", "sh")[:4]).replace("$BASE", "./base")
    for program, *arguments in map(shlex.split, script.splitlines()):
        if program == "ballast":
            ballast.run(*arguments)
        else:
            run = Launch(tmp_path, arguments[-1], *arguments[2:4], run="runs/desk")
    assert any(step.get("actor/grad_norm", 0) > 0 for step in run.steps)
    assert all(step["ballast/unscorable"] == 0 for step in run.steps)
    assert any(episode["success"] for episode in read_jsonl("after.jsonl"))
    assert "renew_loan" in Path("desk-model/tools.json").read_text()
