// What a Windows library would get from the C runtime, had it one.
#ifdef _WIN32

int _fltused;  // the compiler refers to this wherever floats are used

int DllMainCRTStartup(void *library, unsigned reason, void *reserved) {
    (void)library;
    (void)reason;
    (void)reserved;
    return 1;
}

#endif
