// What a Windows library would get from the C runtime, had it one.
#ifdef _WIN32

int _fltused;  // the compiler refers to this wherever floats are used

// A stack grows only a page at a time. So a function with a larger frame calls this first, with the frame's size in
// rax, to touch each of its pages in turn. It must change no register.
__attribute__((naked)) void ___chkstk_ms(void) {
    __asm__(
        "push %rax\n"
        "push %rcx\n"
        "mov %rsp, %rcx\n"
        "1: sub $4096, %rcx\n"
        "test %al, (%rcx)\n"
        "sub $4096, %rax\n"
        "ja 1b\n"
        "pop %rcx\n"
        "pop %rax\n"
        "ret\n");
}

int DllMainCRTStartup(void *library, unsigned reason, void *reserved) {
    (void)library;
    (void)reason;
    (void)reserved;
    return 1;
}

#endif
