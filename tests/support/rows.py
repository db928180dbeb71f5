"""Writing conversations, and reading what a method would learn from them."""

import tiny


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def learnt(prepared):
    """Each stored sequence, with what counts in capitals."""
    tokenizer = tiny.make_tokenizer()
    return [
        "".join(
            token.upper() if any(start <= i < end for start, end in each["spans"]) else token
            for i, token in enumerate(tokenizer.convert_ids_to_tokens(each["token_ids"]))
        )
        for row in prepared.train
        for each in row.sequences
    ]
