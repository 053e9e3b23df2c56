/* Putting our functions into the slots through which each loaded library calls the C library. */
#include "hook.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/auxv.h>

enum { MOST_HOOKS = 128 };

typedef struct {
    char *name;
    ElfW(Addr) base;
    const ElfW(Phdr) *headers;
    int count;
} Library;

typedef struct {
    Library *libraries;
    size_t count;
    unsigned long long adds;
} Census;

static struct {
    Hook hook;
    void *real;
    const Hook *list;
} hooks[MOST_HOOKS];
static int hook_count;
static uint8_t begins_a_hook[256][256]; /* by a name's first two bytes */
static pthread_mutex_t census_lock = PTHREAD_MUTEX_INITIALIZER;
static Census visited;

/* cffi loads libraries where Python cannot see it, and calls this before it looks up a function. */
static char *our_dlerror(void) {
    char *error = dlerror();
    if (!error && setup) hook_new_libraries();
    return error;
}

static const Hook cffi_hooks[] = {{"dlerror", our_dlerror}, {0}};

/* Some are kept only for old libraries, under glibc's first version on x86-64 or on ARM. */
static void *usual_function(const char *name) {
    return dlsym(RTLD_DEFAULT, name) ?: dlvsym(RTLD_DEFAULT, name, "GLIBC_2.2.5")
                                     ?: dlvsym(RTLD_DEFAULT, name, "GLIBC_2.17");
}

static void list_hooks(void) {
    const Hook *lists[] = {path_hooks,   change_hooks, stat_hooks,    open_hooks, lock_hooks,
                           stream_hooks, read_hooks,   mapping_hooks, wait_hooks, cffi_hooks,
                           folder_hooks};
    for (size_t list = 0; list < sizeof lists / sizeof *lists; list++)
        for (const Hook *hook = lists[list]; hook->name; hook++, hook_count++) {
            hooks[hook_count].hook = *hook, hooks[hook_count].list = lists[list];
            hooks[hook_count].real = usual_function(hook->name);
            begins_a_hook[(uint8_t)hook->name[0]][(uint8_t)hook->name[1]] = 1;
        }
}

static const ElfW(Phdr) *segment(const Library *library, ElfW(Word) type, const void *address) {
    for (const ElfW(Phdr) *one = library->headers; one < library->headers + library->count; one++)
        if (one->p_type == type && (ElfW(Addr))address - library->base - one->p_vaddr < one->p_memsz)
            return one;
    return NULL;
}

static void put(const Library *library, void **slot, void *ours) {
    uintptr_t size = getpagesize(), page = (uintptr_t)slot & -size;
    const ElfW(Phdr) *loaded = segment(library, PT_LOAD, slot);
    const ElfW(Phdr) *sealed = segment(library, PT_GNU_RELRO, slot);
    int is_sealed = sealed && page + size <= library->base + sealed->p_vaddr + sealed->p_memsz;
    if (!loaded || !(loaded->p_flags & PF_W) || (uintptr_t)slot % sizeof *slot) return;
    if (is_sealed && mprotect((void *)page, size, PROT_READ | PROT_WRITE)) return;
    __atomic_store_n(slot, ours, __ATOMIC_RELEASE);
    if (is_sealed) mprotect((void *)page, size, PROT_READ);
}

/* The loader has made most addresses in the dynamic section absolute, but not on every system. */
static void *address_in(const Library *library, ElfW(Addr) address) {
    if (segment(library, PT_LOAD, (void *)address)) return (void *)address;
    address += library->base;
    return segment(library, PT_LOAD, (void *)address) ? (void *)address : NULL;
}

/* The interpreter names files only through Python's functions, which _enable/files.py replaces. */
static int is_meant(const Hook *list, int is_python, int is_cffi) {
    if (list == cffi_hooks) return is_cffi;
    if (list == folder_hooks) return is_python;
    return !is_python || (list != path_hooks && list != change_hooks && list != stat_hooks);
}

/* A slot is ours to take if it has the usual function, or has yet to be filled. */
static void patch(const Library *library) {
    ElfW(Addr) value[DT_NUM] = {0}, relative = 0;
    for (const ElfW(Phdr) *one = library->headers; one < library->headers + library->count; one++)
        for (ElfW(Dyn) *entry = (void *)(library->base + one->p_vaddr);
             one->p_type == PT_DYNAMIC && entry->d_tag; entry++) {
            if ((size_t)entry->d_tag < DT_NUM) value[entry->d_tag] = entry->d_un.d_val;
            if (entry->d_tag == DT_RELACOUNT) relative = entry->d_un.d_val;
        }
    if (!value[DT_SYMTAB] || !value[DT_STRTAB] || segment(library, PT_LOAD, patch)) return;
    const ElfW(Sym) *symbols = address_in(library, value[DT_SYMTAB]);
    const char *names = address_in(library, value[DT_STRTAB]);
    if (!symbols || !names) return;
    if (value[DT_SONAME] && strstr(names + value[DT_SONAME], "san.so")) return; /* a sanitizer */
    int is_python = segment(library, PT_LOAD, in_the_interpreter) != NULL;
    int is_cffi = strstr(library->name, "_cffi_backend") != NULL;
    ElfW(Addr) tables[][3] = {{value[DT_JMPREL], value[DT_PLTREL] == DT_RELA ? value[DT_PLTRELSZ] : 0},
                              {value[DT_RELA], value[DT_RELASZ], relative}};
    for (int table = 0; table < 2; table++) {
        const ElfW(Rela) *rows = address_in(library, tables[table][0]);
        for (size_t at = tables[table][2]; rows && at < tables[table][1] / sizeof *rows; at++) {
            const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(rows[at].r_info)];
            const uint8_t *name = (const uint8_t *)names + symbol->st_name;
            if (symbol->st_shndx != SHN_UNDEF || !*name || !begins_a_hook[name[0]][name[1]]) continue;
            void **slot = (void **)(library->base + rows[at].r_offset);
            for (int number = 0; number < hook_count; number++)
                if (!strcmp((const char *)name, hooks[number].hook.name) && hooks[number].real &&
                    is_meant(hooks[number].list, is_python, is_cffi) &&
                    (*slot == hooks[number].real || (!table && segment(library, PT_LOAD, *slot))))
                    put(library, slot, hooks[number].hook.ours);
        }
    }
}

static int add(struct dl_phdr_info *one, size_t size, void *into) {
    Census *census = into;
    census->adds = one->dlpi_adds;
    if (census->adds == visited.adds) return 1;
    Library *more = realloc(census->libraries, (census->count + 1) * sizeof *more);
    if (!more) return 1;
    census->libraries = more;
    more[census->count++] =
        (Library){strdup(one->dlpi_name), one->dlpi_addr, one->dlpi_phdr, one->dlpi_phnum};
    return 0;
}

static int is_among(const Census *census, const Library *library) {
    for (size_t at = 0; at < census->count; at++)
        if (census->libraries[at].headers == library->headers && census->libraries[at].name &&
            !strcmp(census->libraries[at].name, library->name))
            return 1;
    return 0;
}

/* Opening a library again waits until the loader has finished with it, and keeps it there. */
void hook_new_libraries(void) {
    if (pthread_mutex_trylock(&census_lock)) return;
    if (!hook_count) list_hooks();
    Census census = {0}, *old = &visited;
    dl_iterate_phdr(add, &census);
    for (size_t at = 0; at < census.count; at++) {
        Library *library = &census.libraries[at];
        int is_the_kernels = (uintptr_t)library->headers - getauxval(AT_SYSINFO_EHDR) < (uintptr_t)getpagesize();
        if (!library->name || is_the_kernels || is_among(old, library)) continue;
        void *handle = dlopen(*library->name ? library->name : NULL, RTLD_LAZY | RTLD_NOLOAD);
        struct link_map *map;
        if (handle && !dlinfo(handle, RTLD_DI_LINKMAP, &map) && map->l_addr == library->base)
            patch(library);
        if (handle) dlclose(handle);
    }
    if (census.count) {
        for (size_t at = 0; at < old->count; at++) free(old->libraries[at].name);
        free(old->libraries);
        visited = census;
        dlerror();
    }
    pthread_mutex_unlock(&census_lock);
}
