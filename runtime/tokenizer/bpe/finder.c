#include "runtime/tokenizer/bpe/finder.h"

#include <utf8proc.h>

#include "runtime/tokenizer/bpe/pattern.h"

typedef struct {
    uint64_t number;            /* the root's is 0 */
    const sbp_bpe_token *token; /* that ends here, or NULL */
} trie_node;

static uint64_t key_of(const trie_node *parent, char byte)
{
    return (parent ? parent->number : 0) << 8 | (unsigned char)byte;
}

void sbp_finder_add(sbp_token_finder *finder, sbp_bytes text, const sbp_bpe_token *token)
{
    trie_node *node = NULL;
    for (size_t i = 0; i < text.size; i++) {
        uint64_t key = key_of(node, text.data[i]);
        void **slot = sbp_map_slot(&finder->nodes, &key, sizeof key);
        const trie_node fresh = {.number = finder->nodes.count};
        if (!*slot)
            *slot = SBP_COPY(finder->nodes.arena, &fresh, 1);
        node = *slot;
    }
    if (node && !node->token) {
        node->token = token;
        finder->starts_token[(unsigned char)*text.data] = true;
    }
}

static void match_longest(sbp_found_token *found, const sbp_token_finder *finder, size_t at)
{
    const trie_node *node = NULL;
    while (at < found->text.size) {
        uint64_t key = key_of(node, found->text.data[at++]);
        node = sbp_map_find(&finder->nodes, &key, sizeof key);
        if (!node)
            return;
        if (node->token) {
            found->token = node->token;
            found->searched = at;
        }
    }
}

static bool is_space(const char *text)
{
    int32_t code = 0;
    utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)sbp_character_size(text), &code);
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

/* As in transformers, the search goes on inside the white space that a token has taken. */
void sbp_finder_next(sbp_found_token *found, const sbp_token_finder *finder)
{
    const sbp_bytes text = found->text;
    size_t at = found->searched;
    found->token = NULL;
    for (; at < text.size; at++) {
        if (finder->starts_token[(unsigned char)text.data[at]])
            match_longest(found, finder, at);
        if (found->token)
            break;
    }
    found->start = found->taken;
    found->stop = at > found->start ? at : found->start;
    if (!found->token)
        return;
    while (found->token->strips_left && found->stop > found->start &&
           is_space(text.data + sbp_character_before(text.data, found->stop)))
        found->stop = sbp_character_before(text.data, found->stop);
    if (!found->token->strips_right || found->taken < found->searched)
        found->taken = found->searched;
    while (found->token->strips_right && found->taken < text.size &&
           is_space(text.data + found->taken))
        found->taken += sbp_character_size(text.data + found->taken);
}
