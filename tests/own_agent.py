"""A team's own verl tools and agent loop, which know nothing of Ballast."""

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse


class Canned(BaseTool):
    """Gives the answer in its `create_kwargs`, and pays for the call."""

    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.answers = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.answers[instance_id] = kwargs["create_kwargs"].get("answer", self.config["answer"])
        return instance_id, response

    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=self.answers[instance_id]), self.config["pays"], {}

    async def release(self, instance_id, **kwargs):
        del self.answers[instance_id]


class TwoSequences(AgentLoopBase):
    """Takes two turns, and returns each as a sequence of its own."""

    async def run(self, sampling_params, **row):
        context, outputs = self.tokenizer.apply_chat_template(row["raw_prompt"], add_generation_prompt=True), []
        context = context["input_ids"]
        for _ in range(2):
            params = {**sampling_params, "max_tokens": 16}
            turn = await self.server_manager.generate("id", prompt_ids=context, sampling_params=params)
            outputs.append(
                AgentLoopOutput(
                    prompt_ids=context,
                    response_ids=turn.token_ids,
                    response_mask=[1] * len(turn.token_ids),
                    response_logprobs=turn.log_probs,
                    metrics=AgentLoopMetrics(),
                    extra_fields=turn.extra_fields,
                )
            )
            context = context + turn.token_ids + self.tokenizer.encode("<tool> verified <agent>")
        return outputs
