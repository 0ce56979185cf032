"""Record one rollout and read it as a trainer would. Start a router first (`make run`), then:

python examples/quickstart.py [URL]
"""

import os
import sys

import httpx
from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
key = os.environ.get("ROLLOUT_ROUTER_ADMIN_KEY")
router = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"} if key else {})

# The trainer opens a session and fixes how it samples.
session = router.post("/sessions", json={"temperature": 0.7, "top_k": 40}).raise_for_status().json()

# The agent knows only a base URL.
agent = OpenAI(base_url=session["base_url"], api_key="unused")
messages = []
for question in ["What is the capital of France?", "And of Italy?"]:
    messages.append({"role": "user", "content": question})
    reply = agent.chat.completions.create(model="policy", messages=messages, max_tokens=24).choices[0].message
    messages.append(reply)
    print(f"> {question}\n{reply.content}\n")

# The harness scores the rollout, and the trainer reads exactly what was sampled.
path = f"/sessions/{session['session_id']}"
router.post(f"{path}/finish", json={"reward": float("Rome" in reply.content)}).raise_for_status()
[sample] = router.get(f"{path}/samples", params={"format": "json"}).raise_for_status().json()["samples"]

trained = [i for i, loss in enumerate(sample["loss_mask"]) if loss]
print(f"One sample of {len(sample['tokens'])} tokens, {len(trained)} of them sampled. Reward: {sample['reward']}.")
for i in trained[:5]:
    print(f"  token {sample['tokens'][i]:>5}  logprob {sample['logprobs'][i]:8.4f}  mask of {sample['mask_sizes'][i]}")
