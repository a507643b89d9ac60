"""The functions and types that an exported file may need. It gets only those that it uses."""

from gbtrees.data.text import GAP, IGNORED, MODULUS, PAIR_FACTOR, PLACE_FACTORS, RUN_FACTOR

TREES_AT_ONCE = 32

TEXT = r"""
/* Some bytes of UTF-8, and whether to read their ASCII capitals as small letters. */
typedef struct { const unsigned char *start, *end; int is_lower; } text;

static text whole_text(const char *string) {
    text whole;
    whole.start = (const unsigned char *)(string ? string : "");
    whole.end = whole.start + strlen((const char *)whole.start);
    whole.is_lower = 0;
    return whole;
}
"""

TRIM = r"""
static int is_space(int letter) {
    return letter == ' ' || letter == '\t' || letter == '\n' || letter == '\r';
}

static text trim(text words) {
    while (words.start < words.end && is_space(words.start[0])) words.start++;
    while (words.start < words.end && is_space(words.end[-1])) words.end--;
    return words;
}
"""

NUMBER_IN = r"""
/* Return the next letter of a text without its thousands marks, and with a point for its `mark`. */
static int next_plain(text *words, int mark) {
    while (words->start < words->end && *words->start == (mark == '.' ? ',' : '.')) words->start++;
    if (words->start == words->end) return 0;
    return *words->start++ == mark ? '.' : words->start[-1];
}

/* The first number. It is converted without its point, which the locale might not take. */
static double number_in(text words, int mark) {
    char digits[80];
    int before = 0, last = 0, letter, size = 0, n, exponent = 0, power = 0, sign = 1;
    while ((letter = next_plain(&words, mark)) && (letter < '0' || letter > '9')) {
        before = last;
        last = letter;
    }
    if (!letter) return NAN;
    if ((last == '.' ? before : last) == '-') digits[size++] = '-';
    for (n = 0; last != '.' && n < 30 && letter >= '0' && letter <= '9'; n++) {
        digits[size++] = (char)letter;
        letter = next_plain(&words, mark);
    }
    if (last == '.' || letter == '.') {
        if (last != '.') letter = next_plain(&words, mark);
        for (; exponent > -30 && letter >= '0' && letter <= '9'; exponent--) {
            digits[size++] = (char)letter;
            letter = next_plain(&words, mark);
        }
        if (!exponent) letter = 0;
    }
    if (letter == 'e' || letter == 'E') {
        letter = next_plain(&words, mark);
        if (letter == '-') sign = -1;
        if (letter == '-' || letter == '+') letter = next_plain(&words, mark);
        for (n = 0; n < 2 && letter >= '0' && letter <= '9'; n++) {
            power = 10 * power + letter - '0';
            letter = next_plain(&words, mark);
        }
    }
    exponent += sign * power;
    digits[size++] = 'e';
    digits[size++] = exponent < 0 ? '-' : '+';
    for (n = 100; n; n /= 10) digits[size++] = (char)('0' + abs(exponent) / n % 10);
    digits[size] = 0;
    return strtod(digits, NULL);
}
"""

ELEMENT = r"""
static double element(text list, int place) {
    text item = list;
    for (; place && item.start < list.end; item.start++) place -= *item.start == ',';
    for (item.end = item.start; item.end < list.end && *item.end != ',';) item.end++;
    return number_in(item, '.');
}
"""

LOWER = r"""
static text lower(text words) {
    words.is_lower = 1;
    return words;
}
"""

TEXT_POSITION = r"""
static int compare(text words, const char *key) {
    for (; words.start < words.end; words.start++, key++) {
        int letter = *words.start;
        if (words.is_lower && letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
        if (letter != (unsigned char)*key) return letter - (unsigned char)*key;
    }
    return *key ? -1 : 0;
}

/* The place of a text among some keys in ascending order, or else their number. */
static int64_t text_position(text words, const char *const *keys, size_t n_keys) {
    size_t low = 0, high = n_keys;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        int order = compare(words, keys[middle]);
        if (order == 0) return (int64_t)middle;
        if (order < 0) high = middle; else low = middle + 1;
    }
    return (int64_t)n_keys;
}
"""

# For keys of the C type `type`.
POSITION = r"""
/* The place of a key among some in ascending order, or else their number. */
static int64_t {name}_position({type} key, const {type} *keys, size_t n_keys) {{
    size_t first = 0, length;
    for (length = n_keys; length > 1; length -= length / 2)
        first += keys[first + length / 2] <= key ? length / 2 : 0;
    return (int64_t)(keys[first] == key ? first : n_keys);
}}
"""

BUCKET = r"""
/* 0 for a missing value, or else 1 + the number of edges below it. The last edge is infinite. */
static int64_t bucket(double value, const double *edges, size_t n_edges) {
    size_t first = 0, length;
    for (length = n_edges; length > 1; length -= length / 2)
        first += edges[first + length / 2 - 1] < value ? length / 2 : 0;
    return isnan(value) ? 0 : (int64_t)first + 1;
}
"""

# These two are written for each ensemble, so that nodes are small and loops have fixed sizes.
NODE = r"""
/* A row goes on to the node `left`, plus bit `test + bucket` of a table. A leaf stays. */
typedef struct {{ uint32_t left; unsigned input : {input_bits}, test : {test_bits}; }} {name}_node;
"""

ADD_TREES = r"""
/* Several trees take each step together, so that their loads overlap. */
static void add_{name}(const uint8_t *buckets, float *restrict logits) {{
    size_t first, i, k;
    for (first = 0; first < {n_trees}; first += {at_once}) {{
        uint32_t reached[{at_once}], step;
        memcpy(reached, {roots} + first, sizeof reached);
        for (step = {depths}[first / {at_once}]; step > 0; step--)
            for (i = 0; i < {at_once}; i++) {{
                const {name}_node split = {nodes}[reached[i]];
                const uint32_t bit = (uint32_t)split.test + buckets[split.input];
                reached[i] = split.left + ({goes_right}[bit / 32] >> bit % 32 & 1);
            }}
        for (i = 0; i < {at_once}; i++) reached[i] = {leaves}[reached[i]];
        for (i = 0; i < {at_once} && first + i < {n_trees}; i++) {{
            const float *values = {values} + (size_t)reached[i] * {n_logits};
            for (k = 0; k != {n_in_fours}; k++) logits[k] += values[k];
            for (; k < {n_logits}; k++) logits[k] += values[k];
        }}
    }}
}}
"""

# `gbtrees.data.text` defines each step.
WORDS = rf"""
typedef struct {{
    int has_pairs, has_runs;
    size_t n_letters, n_tokens, n_scores, n_flags;
    const int64_t *letters, *codes, *hashes;
    const int32_t *squares, *weights, *flags;
}} text_model;

/* Decode a character, and move past it. Bytes that are not UTF-8 give a letter of no alphabet. */
static int64_t next_letter(text *words) {{
    int64_t letter = *words->start++;
    int n_more = letter >= 0xf0 ? 3 : letter >= 0xe0 ? 2 : 1;
    if (letter < 0xc0) return letter < 0x80 ? letter : 0;
    for (letter &= 0x3f >> n_more; n_more > 0; n_more--) {{
        if ((*words->start & 0xc0) != 0x80) return 0;
        letter = letter << 6 | (*words->start++ & 0x3f);
    }}
    return letter;
}}

/* Add a token to the scores and to their sum of squares, which follows them, unless it was seen. */
static void add_token(const text_model *model, int64_t hash, uint8_t *seen, double *sums) {{
    size_t k, place = (size_t)integer_position(hash, model->hashes, model->n_tokens);
    if (place == model->n_tokens || (seen[place / 8] >> place % 8 & 1)) return;
    seen[place / 8] |= (uint8_t)(1 << place % 8);
    for (k = 0; k < model->n_scores; k++) sums[k] += model->weights[k * model->n_tokens + place];
    sums[k] += model->squares[place];
}}

static int is_digit(int letter) {{ return letter >= '0' && letter <= '9'; }}

/* It is converted without its point, which the locale might not take. */
static double first_number(text words) {{
    const unsigned char *at = words.start;
    char digits[32];
    int size = 0, n_whole = 0, n_decimals = 0;
    while (at < words.end && !is_digit(*at)) at++;
    if (at == words.end) return NAN;
    if (at > words.start && at[-1] == '-') digits[size++] = '-';
    for (; n_whole < 15 && is_digit(*at); n_whole++) digits[size++] = (char)*at++;
    if (*at++ == '.')
        for (; n_decimals < 9 && is_digit(*at); n_decimals++) digits[size++] = (char)*at++;
    memcpy(digits + size, "e-0", 4);
    digits[size + 2] = (char)('0' + n_decimals);
    return strtod(digits, NULL);
}}

/* Write the scores, the flags, the length and the first number. `seen` and `floats` start as 0. */
static void read_words(const text_model *model, text words, uint8_t *seen, double *floats) {{
    static const int64_t factors[] = {{{", ".join(map(str, PLACE_FACTORS))}}};
    int64_t previous = {GAP}, word = 0, last_word = -1, runs[4] = {{{GAP} + 1, 0, 0, 0}};
    size_t k, place = 0, length = 0, n_codes = 1;
    double norm;
    int is_last = 0;
    floats[model->n_scores + model->n_flags + 1] = first_number(words);
    while (!is_last) {{
        int64_t code = {GAP};
        is_last = words.start == words.end;
        if (!is_last) {{
            int64_t letter = next_letter(&words);
            code = model->codes[integer_position(letter, model->letters, model->n_letters)];
        }}
        if (code == {IGNORED} || (code == {GAP} && previous == {GAP})) continue;
        if (previous != {GAP} && (code == {GAP} || ((code | previous) & 1))) {{
            add_token(model, word, seen, floats);
            if (model->has_pairs && last_word >= 0)
                add_token(model, (last_word * {PAIR_FACTOR} + word) % {MODULUS}, seen, floats);
            last_word = word;
            word = 0;
            place = 0;
        }}
        if (code != {GAP}) {{
            word = (word + code * factors[place++ % {len(PLACE_FACTORS)}]) % {MODULUS};
            length++;
        }}
        n_codes++;
        for (k = 3; model->has_runs && k > 0; k--) {{
            runs[k] = (runs[k - 1] * {RUN_FACTOR} + code) % {MODULUS};
            if (k >= 2 && k < n_codes) add_token(model, runs[k], seen, floats);
        }}
        runs[0] = code + 1;
        previous = code;
    }}
    norm = sqrt(floats[model->n_scores] < 1 ? 1 : floats[model->n_scores]);
    for (k = 0; k < model->n_scores; k++) floats[k] /= norm;
    for (k = 0; k < model->n_flags; k++)
        floats[model->n_scores + k] = seen[model->flags[k] / 8] >> model->flags[k] % 8 & 1;
    floats[model->n_scores + model->n_flags] = (double)length;
}}
"""
