/* A document of protobuf's text format, or of XML. Names may repeat. XML's attributes are children
 * like its elements. */
#ifndef SBP_FORMATS_TREE_H
#define SBP_FORMATS_TREE_H

#include "formats/file.h"

enum { SBP_DEEPEST_TREE = 100 };

typedef struct sbp_tree {
    const char *name;
    const char *text; /* "" if it has none; may hold NULs */
    size_t size;
    int line;
    struct sbp_tree *first, *last, *next;
} sbp_tree;

sbp_tree *sbp_tree_add(sbp_arena *arena, sbp_tree *parent, const char *name, int line);

/* The first child of that name, or NULL. All of these take NULL as a tree without children. */
const sbp_tree *sbp_tree_child(const sbp_tree *tree, const char *name);
const sbp_tree *sbp_tree_again(const sbp_tree *child);             /* the next of the same name */
const char *sbp_tree_text(const sbp_tree *tree, const char *name); /* "" if it is absent */
int sbp_tree_count(const sbp_tree *tree, const char *name);

#define SBP_EACH_CHILD(child, tree, name)                                                          \
    for (const sbp_tree *(child) = sbp_tree_child(tree, name); (child);                            \
         (child) = sbp_tree_again(child))

/* A number as C, Python or protobuf print it, or true or false. */
bool sbp_tree_number(double *out, const char *text, size_t size);

sbp_status sbp_textproto_parse(const sbp_tree **out, sbp_arena *arena, sbp_bytes text,
                               const char *path, sbp_error *err);

/* `out` is the root element. Text that follows it is passed over, as OpenVINO does. */
sbp_status sbp_xml_parse(const sbp_tree **out, sbp_arena *arena, sbp_bytes text, const char *path,
                         sbp_error *err);

#endif
