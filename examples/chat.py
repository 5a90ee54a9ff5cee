"""Chats with a language model in LiteRT-LM, on NeonLite. docs/litert-lm.md says how to get a bundle.

uv run examples/chat.py smollm.litertlm
"""

import argparse
import os
import sys

import litert_lm
import neonlite


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--most-tokens", type=int, default=200, dest="max_tokens", help="the longest answer, in tokens")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 always picks the most likely token")
    arguments = parser.parse_args()
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    neonlite.attach_litert_lm()
    sampler = litert_lm.SamplerConfig(top_k=40, top_p=0.9, temperature=arguments.temperature)
    with (
        litert_lm.Engine(arguments.bundle, litert_lm.Backend.CPU(thread_count=arguments.threads)) as engine,
        engine.create_conversation(sampler_config=sampler, max_output_tokens=arguments.max_tokens) as conversation,
    ):
        print("Ask something, or end with Ctrl-D.", file=sys.stderr)
        for question in filter(None, map(str.strip, sys.stdin)):
            for chunk in conversation.send_message_stream(question):
                print(chunk, end="", flush=True)
            print(flush=True)


main()
