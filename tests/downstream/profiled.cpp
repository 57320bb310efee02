// A program whose call sites hold known bytes, for `.ci/heavy/profiles`. With PLUGIN defined, it is a library that it loads.

#include <atomic>
#include <cassert>
#include <cstdlib>
#include <dlfcn.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

constexpr size_t MB = 1000000;

#ifdef PLUGIN
extern "C" void *PLUGIN(size_t bytes) { return malloc(bytes); }
#else

namespace model {
struct Node {
    Node *next;
    char payload[40];
};

template <typename Element> Element *weights(size_t bytes) { return new Element[bytes / sizeof(Element)]; }

Node *graph(size_t bytes) {
    Node *head = nullptr;
    for (size_t held = 0; held < bytes; held += sizeof(Node)) head = new Node{head};
    return head;
}

// A sampler with a fixed stride could fall in step with this.
void alternate(size_t bytes) {
    struct Site {
        static void *small() { return malloc(64); }
        static void *large() { return malloc(192); }
    };
    for (size_t held = 0; held < bytes; held += 256) Site::small(), Site::large();
}
} // namespace model

// The library is gone when the profile is written, and the next one is probably where it was.
void *from_plugin(const char *path, const char *name, size_t bytes) {
    void *library = dlopen(path, RTLD_NOW);
    void *block = reinterpret_cast<void *(*)(size_t)>(dlsym(library, name))(bytes);
    dlclose(library);
    return block;
}

void *in_child(size_t bytes) { return malloc(bytes); }

void fork_both_ways() {
    int status;
    if (fork() == 0) alarm(60), _exit(!in_child(500 * MB));
    assert(wait(&status) > 0 && status == 0);
    // This one's block is in our own heap, and must stay below its peak.
    if (vfork() == 0) free(in_child(100 * MB)), _exit(0);
    assert(wait(&status) > 0 && status == 0);
}

// 120 MB are live at its peak.
int main() {
    std::atomic<bool> is_done{false};
    std::thread loader([&] {
        while (!is_done) free(from_plugin("./first.so", "first_plugin", 5000));
    });
    std::thread churner([&] {
        while (!is_done) std::vector<char>(rand() % 20000 + 1);
    });
    for (int round = 0; round < 50; round++) fork_both_ways();
    model::Node *graph = model::graph(12 * MB);
    model::alternate(48 * MB);
    is_done = true;
    loader.join(), churner.join();

    from_plugin("./first.so", "first_plugin", 12 * MB);
    from_plugin("./second.so", "second_plugin", 18 * MB);
    delete[] model::weights<float>(30 * MB);
    while (model::Node *node = graph) graph = node->next, delete node;
}
#endif
