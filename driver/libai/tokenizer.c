#include "driver/libai/libai.h"

#include <string.h>

#include "formats/protobuf.h"
#include "formats/value.h"
#include "libsbp/base/map.h"
#include "libsbp/base/text.h"

/* A JSON map from tokens to ids. */
static int64_t count_entries(sbp_arena *scratch, sbp_bytes file)
{
    const sbp_value *tokens = NULL;
    if (sbp_json_parse(&tokens, scratch, file, "", NULL) != SBP_OK || tokens->kind != SBP_VALUE_MAP)
        return 0;
    for (int i = 0; i < tokens->members.count; i++)
        if (tokens->members.at[i].value->kind != SBP_VALUE_SCALAR)
            return 0;
    return tokens->members.count;
}

/* A token on each line, as Python splits lines. One that is repeated counts once. */
static int64_t count_lines(sbp_arena *scratch, sbp_bytes file)
{
    sbp_map tokens = {.arena = scratch};
    if (!sbp_is_utf8(file.data, file.size))
        return 0;
    for (size_t start = 0; start < file.size;) {
        size_t end = start;
        while (end < file.size && file.data[end] != '\n' && file.data[end] != '\r')
            end++;
        sbp_map_slot(&tokens, file.data + start, end - start);
        bool is_crlf = end + 1 < file.size && memcmp(file.data + end, "\r\n", 2) == 0;
        start = end + (is_crlf ? 2 : 1);
    }
    return (int64_t)tokens.count;
}

/* A SentencePiece model is a protobuf message whose fields are all messages. A piece is one. */
static int64_t count_pieces(sbp_arena *scratch, sbp_bytes file)
{
    enum { PIECE_FIELD = 1 };
    int64_t pieces = 0;
    (void)scratch;
    while (file.size) {
        uint64_t tag = 0;
        sbp_bytes content;
        if (!sbp_wire_read(&tag, &content, &file) || (tag & 7) != SBP_WIRE_SIZED)
            return 0;
        pieces += tag >> 3 == PIECE_FIELD;
    }
    return pieces;
}

const sbp_libai_tokenizer *sbp_libai_tokenizer_find(const char *name)
{
    static const sbp_libai_tokenizer tokenizers[] = {
        {.name = "GPT2Tokenizer", .count = count_entries},
        {.name = "Qwen2Tokenizer", .count = count_entries},
        {.name = "BertTokenizer", .count = count_lines},
        {.name = "T5Tokenizer", .count = count_pieces, .has_extra_ids = true},
        {.name = "LlamaTokenizer"},
    };
    for (int t = 0; t < SBP_COUNT(tokenizers); t++)
        if (strcmp(tokenizers[t].name, name) == 0)
            return &tokenizers[t];
    return NULL;
}
