/* XML through expat. Its callbacks must not unwind, so they catch a lack of memory. */
#include <expat.h>
#include <string.h>

#include "formats/encoding.h"
#include "formats/tree.h"

enum { CHUNK_BYTES = 1 << 20, LONGEST_TEXT = 64 }; /* of an element; the rest is cut */

typedef struct {
    sbp_arena *arena;
    XML_Parser expat;
    sbp_tree *open[SBP_DEEPEST_TREE + 1];
    char text[LONGEST_TEXT];
    size_t size;
    int depth;
    bool is_done;
    sbp_status status;
    const char *path;
    sbp_error *err;
} xml_reader;

static int line_of(const xml_reader *p)
{
    return (int)XML_GetCurrentLineNumber(p->expat);
}

static const char *copy(const xml_reader *p, const char *text)
{
    return sbp_copy(p->arena, text, strlen(text) + 1);
}

static sbp_status open_element(xml_reader *p, const char *name, const char **attributes)
{
    if (p->depth == SBP_DEEPEST_TREE)
        return SBP_BAD_INPUT(p->err, "%s:%d: elements nest more than %d deep", p->path, line_of(p),
                             SBP_DEEPEST_TREE);
    sbp_tree *element = sbp_tree_add(p->arena, p->open[p->depth], copy(p, name), line_of(p));
    p->open[++p->depth] = element;
    for (; *attributes; attributes += 2) {
        sbp_tree *attribute = sbp_tree_add(p->arena, element, copy(p, *attributes), element->line);
        attribute->text = copy(p, attributes[1]);
        attribute->size = strlen(attribute->text);
    }
    return SBP_OK;
}

static sbp_status close_element(xml_reader *p)
{
    sbp_tree *element = p->open[p->depth--];
    p->text[p->size] = '\0';
    element->text = p->size ? copy(p, p->text) : "";
    element->size = p->size;
    p->is_done = p->depth == 0;
    return SBP_OK;
}

/* Without `attributes`, the element ends. */
static void on_start(void *context, const char *name, const char **attributes)
{
    xml_reader *p = context;
    if (p->status != SBP_OK || p->is_done)
        return;
    SBP_GUARD(p->status, p->arena, p->err,
              attributes ? open_element(p, name, attributes) : close_element(p));
    p->size = 0;
    if (p->status != SBP_OK || p->is_done)
        XML_StopParser(p->expat, XML_FALSE);
}

static void on_end(void *context, const char *name)
{
    on_start(context, name, NULL);
}

static void on_text(void *context, const char *text, int size)
{
    xml_reader *p = context;
    for (int i = 0; i < size && p->size + 1 < sizeof p->text; i++)
        if (!strchr(" \t\r\n", text[i]))
            p->text[p->size++] = text[i];
}

static void free_parser(void *expat)
{
    XML_ParserFree(expat);
}

sbp_status sbp_xml_parse(const sbp_tree **out, sbp_arena *arena, sbp_bytes text, const char *path,
                         sbp_error *err)
{
    sbp_tree document = {0};
    const char *start = text.data;
    SBP_TRY(sbp_text_decode(&text, arena, path, err));
    /* An editor that adds a mark leaves the declared encoding as it was. */
    xml_reader p = {.arena = arena,
                    .expat = XML_ParserCreate(text.data == start ? NULL : "UTF-8"),
                    .open = {&document},
                    .path = path,
                    .err = err};
    if (!p.expat)
        return SBP_OUT_OF_MEMORY(err);
    sbp_arena_defer(arena, free_parser, p.expat);
    XML_SetUserData(p.expat, &p);
    XML_SetElementHandler(p.expat, on_start, on_end);
    XML_SetCharacterDataHandler(p.expat, on_text);
    for (size_t size = 1; size; text.data += size, text.size -= size) {
        size = text.size < CHUNK_BYTES ? text.size : CHUNK_BYTES;
        if (XML_Parse(p.expat, text.data, (int)size, !size) != XML_STATUS_OK)
            break;
    }
    *out = document.first;
    if (p.status != SBP_OK || p.is_done)
        return p.status;
    enum XML_Error fault = XML_GetErrorCode(p.expat);
    if (fault == XML_ERROR_NO_MEMORY)
        return SBP_OUT_OF_MEMORY(err);
    return SBP_BAD_INPUT(err, "%s:%d: the XML cannot be read: %s", path, line_of(&p),
                         XML_ErrorString(fault));
}
