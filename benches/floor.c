// Lower bounds for the benchmarks: only the system calls that every jail, or every broker, requires.
//
//   floor landlock|mounts [OPTION PATH]... -- CMD...
//   floor listener|two-step-listener -- CMD...
//
// -r and -w grant a directory, -f a file and -d a device. -t, -p and -y mount a tmpfs, a procfs and a
// devpts. -l creates a symlink to the target that the last -s gave.
//
// This is a reference for timing, not a sandbox: it has no re-gate, seccomp filter, init process or
// journal. It requires absolute paths, and each listed before those nested in it.

#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/openat2.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_SETUP_FAILED = 125 };

enum {
    READ_FILE = LANDLOCK_ACCESS_FS_READ_FILE,
    READ_DIR = READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR | LANDLOCK_ACCESS_FS_EXECUTE,
    DEVICE = READ_FILE | LANDLOCK_ACCESS_FS_WRITE_FILE,
    WRITE_DIR = (1 << 16) - 1, // All rights up to IOCTL_DEV, which older headers lack.
};

static int ruleset_fd;
static uint64_t handled_access; // Filesystem rights that this kernel supports.
static int root_fd = -1;    // The new root, in `mounts` mode.

static int check_result(long result, const char *operation, const char *subject) {
    if (result < 0)
        err(EXIT_SETUP_FAILED, "%s %s", operation, subject);
    return result;
}

static void create_ruleset(void) {
    int abi = check_result(syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION),
                   "probe", "Landlock");
    handled_access = (1 << (abi >= 5 ? 16 : abi >= 3 ? 15 : abi == 2 ? 14 : 13)) - 1;
    struct {
        uint64_t files, network, scopes;
    } attr = {
        .files = handled_access,
        .network = abi >= 4 ? 3 : 0, // TCP bind and connect.
        .scopes = abi >= 6 ? 3 : 0,  // Abstract sockets and signals.
    };
    ruleset_fd = check_result(syscall(SYS_landlock_create_ruleset, &attr, sizeof attr, 0), "create", "ruleset");
}

static int open_no_symlinks(const char *path) {
    struct open_how how = {.flags = O_PATH | O_CLOEXEC, .resolve = RESOLVE_NO_SYMLINKS};
    return syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
}

static void add_rule(int fd, uint64_t access, const char *path) {
    struct landlock_path_beneath_attr rule = {.allowed_access = access & handled_access, .parent_fd = fd};
    check_result(syscall(SYS_landlock_add_rule, ruleset_fd, LANDLOCK_RULE_PATH_BENEATH, &rule, 0), "allow", path);
}

// Creates the final component first: its parent usually exists, so one system call suffices.
static void create_mount_point(const char *name, bool is_directory) {
    int result = is_directory ? mkdirat(root_fd, name, 0755) : mknodat(root_fd, name, S_IFREG | 0644, 0);
    const char *slash;
    if (result < 0 && errno == ENOENT && (slash = strrchr(name, '/'))) {
        char parent[PATH_MAX];
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - name), name);
        create_mount_point(parent, true);
        result = is_directory ? mkdirat(root_fd, name, 0755) : mknodat(root_fd, name, S_IFREG | 0644, 0);
    }
    if (result < 0 && errno != EEXIST)
        err(EXIT_SETUP_FAILED, "create mount point /%s", name);
}

static void attach_mount(int mount_fd, const char *path, uint64_t access) {
    create_mount_point(path + 1, access & LANDLOCK_ACCESS_FS_READ_DIR);
    check_result(move_mount(mount_fd, "", root_fd, path + 1, MOVE_MOUNT_F_EMPTY_PATH), "move_mount", path);
    close(mount_fd);
}

// Closes `path_fd`, so that the grant count is not limited by RLIMIT_NOFILE.
static void apply_grant(int path_fd, const char *path, uint64_t access) {
    add_rule(check_result(path_fd, "pin", path), access, path);
    if (root_fd >= 0) {
        int recursive_flags = AT_EMPTY_PATH | AT_RECURSIVE;
        int mount_fd = check_result(open_tree(path_fd, "", recursive_flags | OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC),
                        "open_tree", path);
        struct mount_attr attr = {
            .attr_set = MOUNT_ATTR_NOSUID | (access == DEVICE ? 0 : MOUNT_ATTR_NODEV) |
                        (access == WRITE_DIR ? 0 : MOUNT_ATTR_RDONLY),
        };
        check_result(mount_setattr(mount_fd, "", recursive_flags, &attr, sizeof attr), "mount_setattr", path);
        attach_mount(mount_fd, path, access);
    }
    close(path_fd);
}

static int create_filesystem(const char *type) {
    int context_fd = check_result(fsopen(type, FSOPEN_CLOEXEC), "fsopen", type);
    check_result(fsconfig(context_fd, FSCONFIG_CMD_CREATE, NULL, NULL, 0), "fsconfig", type);
    int mount_fd = check_result(fsmount(context_fd, FSMOUNT_CLOEXEC, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV),
                    "fsmount", type);
    close(context_fd);
    return mount_fd;
}

static void mount_new_filesystem(const char *type, const char *path, uint64_t access) {
    int mount_fd = create_filesystem(type);
    add_rule(mount_fd, access, path);
    attach_mount(mount_fd, path, access);
}

static void write_file(const char *path, const char *text) {
    int fd = check_result(open(path, O_WRONLY | O_CLOEXEC), "open", path);
    check_result(write(fd, text, strlen(text)), "write", path);
    close(fd);
}

static void map_id(const char *path, unsigned id) {
    char line[32];
    snprintf(line, sizeof line, "%u %u 1", id, id);
    write_file(path, line);
}

static void enter_namespaces(void) {
    unsigned uid = geteuid(), gid = getegid();
    check_result(unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNET),
                 "unshare", "namespaces");
    write_file("/proc/self/setgroups", "deny");
    map_id("/proc/self/uid_map", uid);
    map_id("/proc/self/gid_map", gid);
}

static void create_root(void) {
    // Mounting over / does not change the root of a process that already has / as its root.
    root_fd = create_filesystem("tmpfs");
    check_result(move_mount(root_fd, "", AT_FDCWD, "/", MOVE_MOUNT_F_EMPTY_PATH), "move_mount", "/");
}

static void create_symlink(const char *target, const char *path) {
    int result = symlinkat(target, root_fd, path + 1);
    if (result < 0 && errno == ENOENT) {
        create_mount_point(dirname(strdupa(path + 1)), true);
        result = symlinkat(target, root_fd, path + 1);
    }
    check_result(result, "create symlink", path);
}

static void apply_option(char option, const char *path) {
    static const char *symlink_target;
    switch (option) {
    case 'r': apply_grant(open_no_symlinks(path), path, READ_DIR); break;
    case 'w': apply_grant(open_no_symlinks(path), path, WRITE_DIR); break;
    case 'f': apply_grant(open_no_symlinks(path), path, READ_FILE); break;
    case 'd': apply_grant(open_no_symlinks(path), path, DEVICE); break;
    case 't': mount_new_filesystem("tmpfs", path, WRITE_DIR); break;
    case 'p': mount_new_filesystem("proc", path, READ_DIR); break;
    case 'y': mount_new_filesystem("devpts", path, READ_DIR); break;
    case 's': symlink_target = path; break;
    case 'l': create_symlink(symlink_target, path); break;
    default: errx(EXIT_SETUP_FAILED, "unknown option -%c", option);
    }
}

static void enter_new_root(void) {
    check_result(fchdir(root_fd), "enter", "the new root");
    check_result(syscall(SYS_pivot_root, ".", "."), "pivot to", "the new root");
    check_result(umount2(".", MNT_DETACH), "detach", "the old root");
}

// In `mounts` mode the paths are opened inside the new mount namespace, because open_tree clones
// only mounts of the caller's namespace. Each path is therefore resolved once.
static _Noreturn void confine_and_exec(bool use_mounts, char **grants, char **command) {
    create_ruleset();
    if (use_mounts)
        create_root();
    for (char **arg = grants; arg + 1 < command; arg += 2)
        apply_option(arg[0][1], arg[1]);
    if (use_mounts)
        enter_new_root();
    check_result(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "set", "no_new_privs");
    check_result(syscall(SYS_landlock_restrict_self, ruleset_fd, 0), "restrict", "self");
    execvp(command[0], command);
    err(EXIT_SETUP_FAILED, "exec %s", command[0]);
}

static _Noreturn void exit_like_child(int signal_number) {
    (void)signal_number;
    int status;
    check_result(wait(&status), "wait for", "the command");
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

// Returns a listener for each openat of `command`.
static int spawn_with_listener(char **command) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_openat, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof code / sizeof *code, code};
    // The child shares the descriptor table until its exec, and gets the lowest free number.
    int listener_fd = check_result(dup(STDERR_FILENO), "duplicate", "stderr");
    close(listener_fd);
    if (check_result(syscall(SYS_clone, CLONE_FILES | CLONE_VFORK | SIGCHLD, 0, 0, 0, 0), "clone for", command[0]))
        return listener_fd;
    check_result(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "set", "no_new_privs");
    check_result(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program),
                 "install", "the filter");
    execvp(command[0], command);
    err(EXIT_SETUP_FAILED, "exec %s", command[0]);
}

// Opens each path relative to this process's working directory, and injects the descriptor. Without
// `is_two_step`, the injection is also the response. pinfold cannot do that: if the listener is
// stopped or frozen in that ioctl, the command's openat returns 0.
static _Noreturn void serve_opens(bool is_two_step, char **command) {
    signal(SIGCHLD, exit_like_child);
    int listener_fd = spawn_with_listener(command);
    // SECCOMP_IOCTL_NOTIF_SET_FLAGS with SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP, from Linux 6.6.
    ioctl(listener_fd, SECCOMP_IOW(4, __u64), 1);
    for (;;) {
        struct seccomp_notif request = {0};
        if (ioctl(listener_fd, SECCOMP_IOCTL_NOTIF_RECV, &request))
            continue;
        char path[256] = {0};
        struct iovec local = {path, sizeof path - 1}, remote = {(void *)request.data.args[1], sizeof path - 1};
        process_vm_readv(request.pid, &local, 1, &remote, 1, 0);
        int fd = open(path, request.data.args[2], request.data.args[3]);
        struct seccomp_notif_resp response = {.id = request.id, .error = fd < 0 ? -errno : 0};
        if (fd >= 0) {
            struct seccomp_notif_addfd injection = {
                .id = request.id, .flags = is_two_step ? 0 : SECCOMP_ADDFD_FLAG_SEND, .srcfd = fd};
            response.val = check_result(ioctl(listener_fd, SECCOMP_IOCTL_NOTIF_ADDFD, &injection), "inject", path);
            close(fd);
        }
        if (fd < 0 || is_two_step)
            ioctl(listener_fd, SECCOMP_IOCTL_NOTIF_SEND, &response);
    }
}

static _Noreturn void exit_with_usage(void) {
    errx(EXIT_SETUP_FAILED, "usage: floor landlock|mounts [OPTION PATH]... -- CMD...\n"
                            "       floor listener|two-step-listener -- CMD...");
}

int main(int argc, char **argv) {
    bool is_two_step = argc > 1 && !strcmp(argv[1], "two-step-listener");
    if (argc > 3 && (is_two_step || !strcmp(argv[1], "listener")) && !strcmp(argv[2], "--"))
        serve_opens(is_two_step, argv + 3);
    if (argc < 2 || (strcmp(argv[1], "landlock") && strcmp(argv[1], "mounts")))
        exit_with_usage();
    int separator_index = 2;
    while (separator_index + 1 < argc && argv[separator_index][0] == '-' && strcmp(argv[separator_index], "--"))
        separator_index += 2;
    if (separator_index + 1 >= argc || strcmp(argv[separator_index], "--"))
        exit_with_usage();
    char **grants = argv + 2, **command = argv + separator_index + 1;

    if (!strcmp(argv[1], "landlock"))
        confine_and_exec(false, grants, command);

    // Only a child enters the new pid namespace, and vfork is the cheapest way to create one.
    enter_namespaces();
    pid_t child = vfork();
    if (child == 0)
        confine_and_exec(true, grants, command);
    check_result(child, "vfork for", command[0]);
    exit_like_child(SIGCHLD);
}
