/* The code of every registration object. It reads one table, fatlink_program, which src/registration/ fills in for each
   link, so it is compiled only once for each ABI (scripts/build-stubs). Every field of that table is the size of a
   pointer. The file includes no header, because it is also compiled at link time for CPUs with no stored code. */

typedef __SIZE_TYPE__ word;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef void **handle;

#define ENTRY_POINT static __attribute__((used))

/* The record that clang 20 and later leave for each kernel and variable. */
struct entry {
  u64 zero;
  u16 version, kind;
  u32 flags;
  void *address;
  const char *name;
  u64 size, data;
  void *aux;
};

/* clang 19's record. For CUDA and HIP its first word is never zero, which tells the two apart. */
struct entry19 {
  void *address;
  const char *name;
  word size;
  u32 flags, data;
};

enum { OPENMP = 1, CUDA = 2 };
enum { VARIABLE, MANAGED, SURFACE, TEXTURE, TYPE_MASK = 7, EXTERN = 8, CONSTANT = 16, NORMALIZED = 32 };

struct array {
  const char *begin, *end;
};

struct openmp_image {
  struct array code, entries;
};

struct openmp_descriptor {
  int count;
  struct openmp_image *images;
  struct array entries;
};

struct openmp {
  void (*register_lib)(struct openmp_descriptor *);
  void (*unregister_lib)(struct openmp_descriptor *);
  struct openmp_descriptor *descriptor;
  /* Room for a copy of the entries. */
  struct entry *spare;
  word spare_count;
};

struct fatbin_descriptor {
  u32 magic, version;
  const void *image;
  const void **modules;
};

struct gpu {
  handle (*register_binary)(const struct fatbin_descriptor *);
  void (*unregister_binary)(handle);
  void (*function)(handle, void *, const char *, const char *, int, void *, void *, void *, void *, void *);
  void (*variable)(handle, void *, const char *, const char *, int, word, int, int);
  union {
    void (*cuda)(handle, void *, void *, const char *, int, word, int, int);
    void (*hip)(handle, void *, void *, const char *, word, u32);
  } managed;
  void (*surface)(handle, void *, const char *, const char *, int, int);
  void (*texture)(handle, void *, const char *, const char *, int, int, int);
  void (*end)(handle);
  word kind;
  const struct fatbin_descriptor *descriptor;
  handle *saved;
  /* Up to clang 20 each language has an array of its own; later ones share one. */
  struct array own_entries, shared_entries;
  /* Each object from nvcc reports in from its own constructor, with a function that registers its symbols. */
  word module_count;
  word *modules_seen;
  void (**module_callbacks)(handle);
};

extern const struct program {
  int (*at_exit)(void (*)(void));
  const struct openmp *openmp;
  const struct gpu *cuda, *hip;
} fatlink_program __attribute__((visibility("hidden")));

/* Byte by byte, since old arrays have no alignment and there may be no memcpy. */
static void copy(void *to, const char *from, word size) {
  for (word i = 0; i < size; i++) ((volatile char *)to)[i] = from[i];
}

/* Takes the next record off the front of an array, and steps over the zeros that a linker put before it. */
static int take_entry(struct array *rest, struct entry *entry) {
  for (; rest->end - rest->begin >= (__PTRDIFF_TYPE__)sizeof(struct entry19); rest->begin += sizeof(word)) {
    struct entry19 old;
    copy(&old, rest->begin, sizeof old);
    if (old.address) {
      entry->kind = 0;
      entry->flags = old.flags;
      entry->address = old.address;
      entry->name = old.name;
      entry->size = old.size;
      entry->data = old.data;
      entry->aux = 0;
      rest->begin += sizeof old;
      return 1;
    }
    if ((word)(rest->end - rest->begin) < sizeof *entry) continue;
    copy(entry, rest->begin, sizeof *entry);
    if (entry->zero == 0 && entry->version == 1) {
      rest->begin += sizeof *entry;
      return 1;
    }
  }
  return 0;
}

/* libomptarget walks the array itself. It knows nothing of padding, and miscounts when records of another language
   come before its own. If the array holds either, it is given a copy of its own records. */
static void separate_entries(const struct openmp *runtime) {
  struct openmp_descriptor *descriptor = runtime->descriptor;
  const char *begin = descriptor->entries.begin, *end = descriptor->entries.end;
  struct entry entry, *next = runtime->spare;
  word count = 0;
  for (struct array rest = {begin, end}; take_entry(&rest, &entry);) count += entry.kind == OPENMP;
  if (count * sizeof entry == (word)(end - begin) || count > runtime->spare_count) return;
  for (struct array rest = {begin, end}; take_entry(&rest, &entry);)
    if (entry.kind == OPENMP) copy(next++, (const char *)&entry, sizeof entry);
  for (int i = 0; i <= descriptor->count; i++) {
    struct array *entries = i < descriptor->count ? &descriptor->images[i].entries : &descriptor->entries;
    entries->begin = (const char *)runtime->spare;
    entries->end = (const char *)next;
  }
}

static void register_entry(const struct gpu *runtime, const struct entry *entry) {
  handle binary = *runtime->saved;
  void *address = entry->address;
  const char *name = entry->name;
  word size = (word)entry->size;
  int data = (int)entry->data, type = entry->flags & TYPE_MASK;
  int is_extern = !!(entry->flags & EXTERN), is_constant = !!(entry->flags & CONSTANT);
  if (size == 0)
    runtime->function(binary, address, name, name, -1, 0, 0, 0, 0, 0);
  else if (type == VARIABLE)
    runtime->variable(binary, address, name, name, is_extern, size, is_constant, 0);
  else if (type == MANAGED && entry->aux && runtime->kind == CUDA)
    runtime->managed.cuda(binary, entry->aux, address, name, is_extern, size, is_constant, 0);
  else if (type == MANAGED && entry->aux)
    runtime->managed.hip(binary, entry->aux, address, name, size, (u32)data);
  else if (type == SURFACE && runtime->surface)
    runtime->surface(binary, address, name, name, data, is_extern);
  else if (type == TEXTURE && runtime->texture)
    runtime->texture(binary, address, name, name, data, !!(entry->flags & NORMALIZED), is_extern);
}

/* Objects from HIP's old driver share the saved handle: whoever finds it null registers, and whoever finds it set
   unregisters and clears it. */
static void register_gpu(const struct gpu *runtime, void (*unregister)(void)) {
  struct array own = {runtime->own_entries.begin, runtime->own_entries.end};
  struct array shared = {runtime->shared_entries.begin, runtime->shared_entries.end};
  struct entry entry;
  if (!*runtime->saved) *runtime->saved = runtime->register_binary(runtime->descriptor);
  while (take_entry(&own, &entry)) register_entry(runtime, &entry);
  while (take_entry(&shared, &entry))
    if (entry.kind == runtime->kind) register_entry(runtime, &entry);
  for (word i = 0; i < runtime->module_count; i++) runtime->module_callbacks[i](*runtime->saved);
  if (runtime->end) runtime->end(*runtime->saved);
  fatlink_program.at_exit(unregister);
}

static void unregister_gpu(const struct gpu *runtime) {
  if (*runtime->saved) runtime->unregister_binary(*runtime->saved);
  *runtime->saved = 0;
}

static void fatlink_unregister_openmp(void) {
  fatlink_program.openmp->unregister_lib(fatlink_program.openmp->descriptor);
}

static void fatlink_unregister_cuda(void) { unregister_gpu(fatlink_program.cuda); }

static void fatlink_unregister_hip(void) { unregister_gpu(fatlink_program.hip); }

/* The constructor. Each exit handler is installed after its runtime has started, so that it runs before the
   runtime's own. */
ENTRY_POINT void fatlink_register(void) {
  const struct openmp *openmp = fatlink_program.openmp;
  const struct gpu *cuda = fatlink_program.cuda, *hip = fatlink_program.hip;
  if (openmp) {
    if (openmp->spare) separate_entries(openmp);
    openmp->register_lib(openmp->descriptor);
    fatlink_program.at_exit(fatlink_unregister_openmp);
  }
  if (cuda && !cuda->module_count) register_gpu(cuda, fatlink_unregister_cuda);
  if (hip) register_gpu(hip, fatlink_unregister_hip);
}

/* Every __cudaRegisterLinkedBinary_ID is this function. The runtime takes the fat binary only together with the list
   of the modules in it, so the last module to report registers them all. */
ENTRY_POINT void fatlink_register_module(void (*callback)(handle), const struct fatbin_descriptor *module) {
  const struct gpu *cuda = fatlink_program.cuda;
  word index = (*cuda->modules_seen)++;
  if (index >= cuda->module_count) return;
  cuda->descriptor->modules[index] = module->image;
  cuda->module_callbacks[index] = callback;
  if (index + 1 == cuda->module_count) register_gpu(cuda, fatlink_unregister_cuda);
}
