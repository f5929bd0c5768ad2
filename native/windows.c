// What a Windows library would get from the C runtime, had it one.
#ifdef _WIN32

#ifdef __aarch64__

// A stack grows only a page at a time. So a function with a larger frame calls this first, with the frame's size in
// x15, in units of 16 bytes, to touch each of its pages in turn. It may change x16 and x17.
__attribute__((naked)) void __chkstk(void) {
    __asm__(
        "lsl x16, x15, #4\n"
        "mov x17, sp\n"
        "1: sub x17, x17, #4096\n"
        "subs x16, x16, #4096\n"
        "ldr xzr, [x17]\n"
        "b.gt 1b\n"
        "ret\n");
}

#else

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

#endif

int DllMainCRTStartup(void *library, unsigned reason, void *reserved) {
    (void)library;
    (void)reason;
    (void)reserved;
    return 1;
}

#endif
