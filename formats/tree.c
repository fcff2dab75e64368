#include "formats/tree.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "formats/quantity.h"

sbp_tree *sbp_tree_add(sbp_arena *arena, sbp_tree *parent, const char *name, int line)
{
    sbp_tree *child = SBP_NEW(arena, sbp_tree, 1);
    *child = (sbp_tree){.name = name, .text = "", .line = line};
    if (parent->last)
        parent->last->next = child;
    else
        parent->first = child;
    return parent->last = child;
}

static const sbp_tree *from(const sbp_tree *child, const char *name)
{
    while (child && strcmp(child->name, name) != 0)
        child = child->next;
    return child;
}

const sbp_tree *sbp_tree_child(const sbp_tree *tree, const char *name)
{
    return tree ? from(tree->first, name) : NULL;
}

const sbp_tree *sbp_tree_again(const sbp_tree *child)
{
    return from(child->next, child->name);
}

const char *sbp_tree_text(const sbp_tree *tree, const char *name)
{
    const sbp_tree *child = sbp_tree_child(tree, name);
    return child ? child->text : "";
}

int sbp_tree_count(const sbp_tree *tree, const char *name)
{
    int count = 0;
    SBP_EACH_CHILD (child, tree, name)
        count++;
    return count;
}

bool sbp_tree_number(double *out, const char *text, size_t size)
{
    static const struct {
        const char *word;
        double value;
    } words[] = {
        {"true", 1}, {"false", 0}, {"inf", INFINITY}, {"infinity", INFINITY}, {"nan", NAN}};
    char digits[64] = {0};
    bool is_negative = size && *text == '-';
    bool is_word = false;
    if (size >= sizeof digits)
        return false;
    memcpy(digits, text + is_negative, size - is_negative);
    for (int w = 0; w < SBP_COUNT(words) && !is_word; w++)
        if ((is_word = strcasecmp(digits, words[w].word) == 0))
            *out = words[w].value;
    if (!is_word && sbp_quantity_parse(out, digits, SBP_IN_NUMBER, NULL) != SBP_OK)
        return false;
    if (is_negative)
        *out = -*out;
    return true;
}
